//! Scores the detector on seeded families of histories.
//!
//! `HISTORIES` and `SEED` in the environment give the larger runs of `docs/growth.md`.

use super::synthetic::{Case, Dice, setting};
use super::{healthy, leaking};
use crate::analysis::growth::Reading;
use crate::analysis::thresholds::MINUTE;
use crate::analysis::verdict::{Context, Detector};
use crate::model::{Sensitivity, State};

/// A name, and a maker of histories.
pub type Family = (&'static str, fn(&mut Dice) -> Case);

fn first_call(case: &mut Case, dice: &mut Dice) -> Option<f64> {
    let mut detector = Detector::new(case.unit);
    let mut at = 0.0;
    while at <= case.end {
        let sample = Reading {
            at,
            value: (case.curve)(at).floor(),
            cpu_seconds: case.cpu.as_mut().map(|cpu| cpu(at)),
        };
        detector.observe(sample, Context::default(), Sensitivity::Normal);
        if detector.state() == State::Leaking {
            return Some(at);
        }
        at += case.interval;
        if dice.between(0.0, 10.0 * MINUTE) < case.outages * case.interval {
            at += dice.exponential(10.0 * MINUTE);
        }
    }
    None
}

/// Prints a row per family, and returns each one's share of right verdicts.
fn score(families: &[Family]) -> Vec<f64> {
    let (histories, mut seeds) = (setting("HISTORIES", 2), Dice::new(setting("SEED", 1)));
    let row = |&(name, make): &Family| {
        let (mut right, mut delays, mut dice) = (0_u32, Vec::new(), seeds.fork());
        for _ in 0..histories {
            let mut case = make(&mut dice.fork());
            match (first_call(&mut case, &mut dice.fork()), case.onset) {
                (None, None) => right += 1,
                (Some(at), Some(onset)) if at > onset => {
                    right += 1;
                    delays.push((at - onset) / MINUTE);
                }
                _ => {}
            }
        }
        delays.sort_by(f64::total_cmp);
        let median = delays.get(delays.len() / 2);
        let median = median.map_or(String::new(), |delay| format!(", median {delay:.1} min"));
        println!("{name:24}{right:5} of {histories} right{median}");
        f64::from(right) / histories as f64
    };
    families.iter().map(row).collect()
}

fn mean(shares: &[f64]) -> f64 {
    shares.iter().sum::<f64>() / shares.len() as f64
}

#[test]
fn leaks_are_called_in_time() {
    let shares = score(leaking::FAMILIES);
    let (families, timely) = (shares.len(), 100.0 * mean(&shares));
    println!("{families} leaking families: {timely:.1}% called in time");
    assert!(timely >= 98.0 && shares.iter().all(|&share| share >= 0.5));
}

#[test]
fn healthy_histories_are_seldom_called() {
    let (plain, lookalikes) = (score(healthy::FAMILIES), score(healthy::LOOKALIKES));
    let all = [&plain[..], &lookalikes].concat();
    for (name, shares) in [
        ("plain", &plain),
        ("lookalike", &lookalikes),
        ("healthy", &all),
    ] {
        let (families, called) = (shares.len(), 100.0 * (1.0 - mean(shares)));
        println!("{families} {name} families: {called:.1}% ever called");
    }
    assert!(mean(&plain) >= 0.98 && plain.iter().all(|&share| share >= 0.5));
    assert!(mean(&lookalikes) >= 0.7);
}
