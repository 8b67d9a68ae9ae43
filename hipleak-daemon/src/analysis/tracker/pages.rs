//! When a process's new pages are sampled, and how far to believe what that finds.

use crate::analysis::verdict::Growth;
use crate::model::observation::Pages;
use crate::model::{ResourceUse, Site, State};

const MIB: f64 = 1024.0 * 1024.0;
/// A smaller rise has too few pages to sample.
const LEAST_GAIN: f64 = MIB;
/// The most host memory that one GPU object is taken to explain. A module can come near it.
const PER_OBJECT: f64 = 2.0 * MIB;
/// Sampling goes on for so many seconds after growth has stopped, so that a lull loses nothing.
const LINGER: f64 = 60.0;
/// Samples of so many times the growth are mostly of old pages, which NUMA balancing makes fault.
const TOO_MUCH: f64 = 3.0;
/// Samples of less than this part of the growth have missed its source, and are not just noisy.
const TOO_LITTLE: f64 = 0.5;

#[derive(Default)]
pub struct PageSampling {
    spell: Option<Spell>,
    /// What the spells before this one cost the process, in seconds.
    earlier_cost: f64,
}

/// Times are on the tracker's clock.
#[derive(Default)]
struct Spell {
    began: f64,
    memory_then: u64,
    until: f64,
    /// The bytes that memory has gained since it began.
    gain: f64,
    found: Pages,
}

impl PageSampling {
    /// Whether to sample now: while memory grows by more than the GPU objects explain.
    pub fn ask(
        &mut self,
        now: f64,
        memory: u64,
        growth: Growth,
        resources: impl Iterator<Item = ResourceUse>,
    ) -> bool {
        let rising = resources.filter(|used| used.state != State::Stable);
        let explained = rising.map(|used| {
            used.growth_per_second * PER_OBJECT + used.bytes_growth_per_second.unwrap_or(0.0)
        });
        if growth.per_second * growth.span >= LEAST_GAIN && growth.per_second > explained.sum() {
            let spell = self.spell.get_or_insert_with(|| Spell {
                began: now,
                memory_then: memory,
                ..Spell::default()
            });
            spell.until = now + LINGER;
            // The rate can lag, and the first reading may have had a request's buffer in it.
            let measured = memory.saturating_sub(spell.memory_then) as f64;
            spell.gain = measured.max(growth.per_second * (now - spell.began));
        }
        if let Some(over) = self.spell.take_if(|spell| now > spell.until) {
            self.earlier_cost += over.found.cost_seconds;
        }
        self.spell.is_some()
    }

    pub fn settle(&mut self, found: Pages) {
        if let Some(spell) = &mut self.spell {
            spell.found = found;
        }
    }

    /// Each with its share of the growth.
    pub fn sites(&self) -> Vec<Site> {
        let believable = |spell: &&Spell| spell.found.kept_bytes <= TOO_MUCH * spell.gain;
        let Some(Spell { gain, found, .. }) = self.spell.as_ref().filter(believable) else {
            return Vec::new();
        };
        let seen = Some(found.resident_bytes / gain).filter(|&seen| seen < TOO_LITTLE);
        let scaled = found.sites.iter().map(|site| {
            let share = site.share * seen.unwrap_or(1.0);
            Site {
                share,
                bytes_share: Some(share),
                ..site.clone()
            }
        });
        scaled.collect()
    }

    pub fn cost_seconds(&self) -> f64 {
        self.earlier_cost + (self.spell.as_ref()).map_or(0.0, |spell| spell.found.cost_seconds)
    }

    pub fn failure(&self) -> Option<&str> {
        self.spell.as_ref()?.found.failure.as_deref()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::Resource;
    use crate::output::fixtures;

    const RISING: Growth = Growth {
        per_second: MIB,
        span: 30.0,
    };

    fn events(per_second: f64) -> impl Iterator<Item = ResourceUse> {
        [fixtures::resource(
            Resource::HipEvent,
            State::Growing,
            100,
            per_second,
        )]
        .into_iter()
    }

    #[test]
    fn only_growth_that_no_object_explains_is_sampled_and_not_for_long_after() {
        let mut sampling = PageSampling::default();
        assert!(!sampling.ask(0.0, 0, Growth::default(), events(0.0)));
        assert!(!sampling.ask(1.0, 0, RISING, events(20.0)));
        assert!(sampling.ask(2.0, 0, RISING, events(0.01)));
        sampling.settle(Pages {
            cost_seconds: 1.0,
            ..Pages::default()
        });
        assert!(sampling.ask(30.0, 0, Growth::default(), events(0.0)));
        assert!(!sampling.ask(70.0, 0, Growth::default(), events(0.0)));
        assert!(sampling.cost_seconds() > 0.9);
    }

    #[test]
    fn samples_that_are_far_from_the_growth_claim_less_or_nothing() {
        let percent = |sampled: f64| {
            let mut sampling = PageSampling::default();
            sampling.ask(0.0, 0, RISING, events(0.0));
            sampling.ask(100.0, 100 << 20, RISING, events(0.0));
            sampling.settle(Pages {
                sites: vec![fixtures::site(1.0, 1.0, &[])],
                kept_bytes: sampled * MIB / 2.0,
                resident_bytes: sampled * MIB,
                ..Pages::default()
            });
            (sampling.sites().first()).map(|site| (site.share * 100.0).round())
        };
        assert_eq!(
            [80.0, 10.0, 2000.0].map(percent),
            [Some(100.0), Some(10.0), None]
        );
    }
}
