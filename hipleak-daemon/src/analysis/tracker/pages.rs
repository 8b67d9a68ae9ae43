//! When a process's new pages are sampled, and how far to believe what that finds.

use crate::analysis::growth::Growth;
use crate::analysis::thresholds::{BURST, CLEARLY, SAMPLING};
use crate::model::observation::Pages;
use crate::model::{Site, Unit};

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
    /// Whether to sample now: while memory grows by more than the GPU objects can account for,
    /// which is `explained` bytes a second, and through a lull.
    pub fn ask(&mut self, now: f64, memory: u64, growth: Option<Growth>, explained: f64) -> bool {
        let is_unexplained =
            |it: &Growth| it.meets(&SAMPLING, Unit::Bytes) && it.per_second > explained;
        if let Some(growth) = growth.filter(is_unexplained) {
            let spell = self.spell.get_or_insert_with(|| Spell {
                began: now,
                memory_then: memory,
                ..Spell::default()
            });
            spell.until = now + BURST;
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
        // Far more than the growth is mostly old pages, which NUMA balancing makes fault.
        let believable = |spell: &&Spell| spell.found.kept_bytes <= CLEARLY * spell.gain;
        let Some(Spell { gain, found, .. }) = self.spell.as_ref().filter(believable) else {
            return Vec::new();
        };
        // Far less has missed the source of the growth, and is not just noise.
        let seen = Some(found.resident_bytes / gain).filter(|&seen| CLEARLY * seen < 1.0);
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

    pub fn failure(&self) -> Option<String> {
        self.spell.as_ref()?.found.failure.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::growth::tests::straight;
    use crate::analysis::thresholds::MIB;
    use crate::output::fixtures;

    #[test]
    fn only_growth_that_no_object_explains_is_sampled_and_not_for_long_after() {
        let (mut sampling, rising) = (PageSampling::default(), Some(straight(MIB, 30.0)));
        assert!(!sampling.ask(0.0, 0, None, 0.0));
        assert!(!sampling.ask(1.0, 0, rising, 2.0 * MIB));
        assert!(sampling.ask(2.0, 0, rising, 0.01 * MIB));
        sampling.settle(Pages {
            cost_seconds: 1.0,
            ..Pages::default()
        });
        assert!(sampling.ask(120.0, 0, None, 0.0));
        assert!(!sampling.ask(160.0, 0, None, 0.0));
        assert!(sampling.cost_seconds() > 0.9);
    }

    #[test]
    fn samples_that_are_far_from_the_growth_claim_less_or_nothing() {
        let percent = |sampled: f64| {
            let mut sampling = PageSampling::default();
            sampling.ask(0.0, 0, Some(straight(MIB, 30.0)), 0.0);
            sampling.ask(100.0, 100 << 20, Some(straight(MIB, 30.0)), 0.0);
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
