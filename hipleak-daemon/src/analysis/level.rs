//! Turns a kernel counter into a level, and says how far that can be trusted.
//!
//! The level may be negative: a process that was found late can release more than it was seen to
//! acquire. The verdict needs that, so that a recycled pool is no growth; only the gauge stops at 0.

use crate::catalog::{Resource, Runtime};
use crate::model::Accuracy;
use crate::model::observation::Count;

/// No live object takes less of its process's memory than this many bytes.
const SMALLEST_OBJECT: f64 = 32.0;

/// What may have kept calls from being counted.
#[derive(Clone, Copy, Debug, Default)]
pub struct Doubts {
    /// The process may have made calls before the probes were in place.
    pub late: bool,
    /// Calls were counted on entry, as if they succeeded.
    pub guessed: bool,
}

/// What to assume for a time in which the probes were mostly off.
#[derive(Clone, Copy, Debug)]
pub struct Extrapolation {
    /// The objects gained in that time, judging by the windows.
    pub gain: f64,
    /// The process's memory now, in bytes.
    pub memory: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Basis {
    Counted,
    Scanned,
    /// The level and the process's memory when the pauses began, for as long as they go on.
    Estimated(Option<(f64, Option<u64>)>),
}

/// The outstanding objects of one resource in one process.
#[derive(Clone, Debug)]
pub struct Level {
    resource: Resource,
    pub counter: Count,
    doubts: Doubts,
    /// Objects that the counter misses, by a scan or an estimate.
    correction: f64,
    basis: Basis,
}

impl Level {
    pub fn new(resource: Resource) -> Self {
        Self {
            resource,
            counter: Count::default(),
            doubts: Doubts::default(),
            correction: 0.0,
            basis: Basis::Counted,
        }
    }

    pub fn update(&mut self, counter: Count, doubts: Doubts, extrapolation: Option<Extrapolation>) {
        let mut before = self.objects();
        if counter.epoch != self.counter.epoch {
            (before, self.correction, self.basis) = (0.0, 0.0, Basis::Counted);
        }
        (self.counter, self.doubts) = (counter, doubts);
        match (extrapolation, self.basis) {
            (Some(extrapolation), _) => self.extrapolate(before, extrapolation),
            (None, Basis::Estimated(_)) => self.basis = Basis::Estimated(None),
            (None, _) => {}
        }
    }

    /// Windows can keep meeting the slow rise of a sawtooth and missing its fall. So the estimate
    /// may grow only as far as the process's memory has made room for.
    fn extrapolate(&mut self, before: f64, Extrapolation { gain, memory }: Extrapolation) {
        let (first_level, first_memory) = match self.basis {
            Basis::Estimated(Some(start)) => start,
            _ => (before, memory),
        };
        let room = memory
            .zip(first_memory)
            .map_or(f64::INFINITY, |(now, then)| {
                now.saturating_sub(then) as f64 / SMALLEST_OBJECT
            });
        let level = (before + gain).clamp(first_level.min(0.0), first_level + room);
        self.correction = level - self.counted();
        self.basis = Basis::Estimated(Some((first_level, first_memory)));
    }

    /// Takes `missed` as the number of objects that the counter lacks.
    pub fn correct(&mut self, missed: f64) {
        (self.correction, self.basis) = (missed, Basis::Scanned);
    }

    /// Whether it is being counted in windows.
    pub fn is_throttled(&self) -> bool {
        matches!(self.basis, Basis::Estimated(Some(_)))
    }

    /// Whether there are objects that no call was seen for.
    pub fn is_incomplete(&self) -> bool {
        match self.basis {
            Basis::Counted => self.has_strangers(),
            Basis::Scanned => false,
            Basis::Estimated(_) => true,
        }
    }

    pub fn objects(&self) -> f64 {
        self.counted() + self.correction
    }

    /// Objects that the handle table does not hold are taken to be of its mean size.
    pub fn bytes(&self) -> f64 {
        let held = self.seen() - f64::from(self.counter.spilled);
        let bytes = self.counter.bytes as f64;
        if held > 0.0 {
            bytes + (self.objects() - held) * bytes / held
        } else {
            bytes
        }
    }

    pub fn accuracy(&self) -> Accuracy {
        match self.basis {
            Basis::Estimated(_) => Accuracy::Estimated,
            _ if self.doubts.guessed || self.counter.spilled > 0 => Accuracy::Inexact,
            Basis::Scanned => Accuracy::Scanned,
            Basis::Counted if self.has_strangers() => Accuracy::LowerBound,
            Basis::Counted => Accuracy::Exact,
        }
    }

    fn counted(&self) -> f64 {
        let balance = self.counter.balance as f64;
        if !self.resource.needs_table() {
            balance
        } else if self.has_strangers() {
            // Only the balance knows of releases whose acquires were never seen.
            self.seen().min(balance)
        } else {
            self.seen()
        }
    }

    fn seen(&self) -> f64 {
        self.counter.acquired as f64 - self.counter.released as f64
    }

    /// HSA's last shutdown ends every object. The others' bulk releases end those of one device or
    /// context, and the counter forgets the rest too.
    fn has_strangers(&self) -> bool {
        match self.counter.epoch {
            0 => self.doubts.late,
            _ => self.resource.runtime() != Runtime::Hsa,
        }
    }
}

/// A level as a gauge shows it.
#[expect(
    clippy::cast_possible_truncation,
    clippy::cast_sign_loss,
    reason = "the cast saturates, at zero too"
)]
pub fn gauge(level: f64) -> u64 {
    level.round() as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    const LATE: Doubts = Doubts {
        late: true,
        guessed: false,
    };

    fn counter(acquired: u64, released: u64, balance: i64) -> Count {
        Count {
            acquired,
            released,
            balance,
            ..Count::default()
        }
    }

    fn level(resource: Resource, counter: Count, doubts: Doubts) -> Level {
        let mut level = Level::new(resource);
        level.update(counter, doubts, None);
        level
    }

    #[test]
    fn a_recycled_pool_from_before_the_attach_is_no_growth() {
        let recycled = Count {
            bytes: 4000,
            ..counter(10, 0, 0)
        };
        let found_late = level(Resource::HipDeviceMemory, recycled, LATE);
        assert_eq!(
            (
                found_late.objects(),
                found_late.bytes(),
                found_late.accuracy()
            ),
            (0.0, 0.0, Accuracy::LowerBound)
        );
        // Seen from birth, the unknown frees were of memory that hipleak does not count.
        let known = level(Resource::HipDeviceMemory, recycled, Doubts::default());
        assert_eq!(
            (known.objects(), known.bytes(), known.accuracy()),
            (10.0, 4000.0, Accuracy::Exact)
        );
    }

    #[test]
    fn spilled_objects_have_the_mean_size() {
        let full = level(
            Resource::OpenClMemory,
            Count {
                bytes: 400,
                spilled: 6,
                ..counter(10, 0, 10)
            },
            Doubts::default(),
        );
        assert_eq!(
            (full.objects(), full.bytes(), full.accuracy()),
            (10.0, 1000.0, Accuracy::Inexact)
        );
    }

    #[test]
    fn only_hsas_bulk_release_gives_an_exact_zero() {
        for (resource, accuracy) in [
            (Resource::HsaSignal, Accuracy::Exact),
            (Resource::CudaEvent, Accuracy::LowerBound),
        ] {
            let mut level = level(resource, counter(5, 0, 5), LATE);
            level.correct(1000.0);
            assert_eq!(
                (level.objects(), level.accuracy()),
                (1005.0, Accuracy::Scanned)
            );
            level.update(
                Count {
                    epoch: 1,
                    ..counter(5, 5, 0)
                },
                LATE,
                None,
            );
            assert_eq!((level.objects(), level.accuracy()), (0.0, accuracy));
        }
    }

    #[test]
    fn an_estimate_rises_only_as_far_as_memory_does_and_counting_goes_on_from_it() {
        let mut level = level(Resource::HsaSignal, counter(100, 0, 100), Doubts::default());
        let mut extrapolate = |memory| {
            level.update(
                counter(107, 0, 107),
                Doubts::default(),
                Some(Extrapolation {
                    gain: 1000.0,
                    memory: Some(memory),
                }),
            );
            level.objects()
        };
        assert_eq!(
            [1 << 20, 1 << 20, 2 << 20, 3 << 20]
                .map(&mut extrapolate)
                .map(gauge),
            [100, 100, 1100, 2100]
        );
        assert!(level.is_throttled());
        level.update(counter(110, 0, 110), Doubts::default(), None);
        assert_eq!(
            (level.objects(), level.accuracy(), level.is_throttled()),
            (2103.0, Accuracy::Estimated, false)
        );
    }
}
