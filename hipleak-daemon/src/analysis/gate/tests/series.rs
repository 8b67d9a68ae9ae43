//! Short runs, sampled every 100 ms.

use crate::analysis::gate::series::{Bounds, Judgement, Recording};
use crate::analysis::growth::tests::assert_near;
use crate::analysis::growth::tests::synthetic::{Dice, fill, ramp};
use crate::analysis::thresholds::HOUR;
use crate::model::{State, Unit};

fn judge(length: f64, mut curve: impl FnMut(f64) -> f64) -> Judgement {
    let mut recording = Recording::default();
    let times = (0..).map(|tick| f64::from(tick) / 10.0);
    for at in times.take_while(|&at| at <= length) {
        recording.push(5000.0 + at, curve(at).floor());
    }
    recording.judge(Unit::Objects, Bounds::default())
}

/// Asserts the state of seeded runs of 10 to 100 s. `shape` gets the share of the run gone by,
/// and up to `in_flight` objects come on top.
#[track_caller]
fn assert_runs(state: State, in_flight: f64, shape: impl Fn(f64) -> f64) {
    for seed in 0..100 {
        let mut dice = Dice::new(seed);
        let length = dice.scale(10.0, 100.0);
        let verdict = judge(length, |t| shape(t / length) + dice.between(0.0, in_flight));
        assert_eq!(verdict.state, state, "seed {seed}, {length} s");
    }
}

#[test]
fn a_signal_lost_per_stream_is_a_leak() {
    assert_runs(State::Leaking, 40.0, |share| 64.0 + 2000.0 * share);
    let verdict = judge(20.0, |t| 100.0 * t);
    assert_near(verdict.growth.unwrap().per_second, 100.0, 0.01);
    assert!(verdict.verdict.to_string().ends_with("(100/s)."));
}

#[test]
fn teardown_does_not_hide_a_leak() {
    // At once, after a rest, and slowly.
    for (stops, released, gone) in [(0.98, 0.98, 0.99), (0.85, 0.94, 0.96), (0.7, 0.7, 1.0)] {
        assert_runs(State::Leaking, 40.0, |share| {
            2000.0 * ramp(share, stops) * (1.0 - ramp(share - released, gone - released))
        });
    }
}

#[test]
fn nor_do_a_large_start_a_sawtooth_or_an_uneven_speed() {
    let leak = |share: f64| 2000.0 * share;
    assert_runs(State::Leaking, 40.0, |s| leak(s) + 1e6 * ramp(s, 0.2));
    assert_runs(State::Leaking, 0.0, |s| {
        leak(s) + 500.0 * (s * 15.0).fract()
    });
    assert_runs(State::Leaking, 40.0, |s| leak(s) + 60.0 * (s * 20.0).sin());
}

#[test]
fn a_few_objects_in_a_long_run_are_a_leak() {
    assert_runs(State::Leaking, 0.0, |share| 15.0 * share);
    let verdict = judge(3.0 * HOUR, |t| t / 60.0 + (t % 1.0) * 50.0);
    assert_eq!(verdict.state, State::Leaking);
    assert_near(verdict.growth.unwrap().per_second, 1.0 / 60.0, 0.05);
}

#[test]
fn a_leak_that_begins_late_is_not_clean() {
    assert_runs(State::Growing, 10.0, |s| 2000.0 * ramp(s - 0.5, 0.5));
}

#[test]
fn an_uneven_rise_is_never_clean() {
    let stairs = |jumps: &'static [(f64, f64)]| {
        move |share| {
            250.0
                + jumps
                    .iter()
                    .filter(|j| j.0 <= share)
                    .map(|j| j.1)
                    .sum::<f64>()
        }
    };
    let few = stairs(&[(0.3, 40.0), (0.4, 60.0), (0.5, 30.0), (0.62, 50.0)]);
    assert_eq!(judge(40.0, |t| few(t / 40.0)).state, State::Growing);
    let many = stairs(&[
        (0.3, 900.0),
        (0.36, 50.0),
        (0.42, 400.0),
        (0.55, 700.0),
        (0.7, 40.0),
        (0.83, 300.0),
        (0.9, 90.0),
    ]);
    assert_ne!(judge(40.0, |t| many(t / 40.0)).state, State::Stable);
}

#[test]
fn churn_steps_and_pools_are_clean() {
    assert_runs(State::Stable, 89.0, |_| 64.0);
    assert_runs(State::Stable, 40.0, |s| 24_600.0 * ramp(s - 0.6, 0.01));
    assert_runs(State::Stable, 40.0, |s| 5000.0 * ramp(s, 0.6));
    assert_runs(State::Stable, 40.0, |s| 5000.0 * fill(s, 0.25));
    assert_runs(State::Stable, 40.0, |s| 5000.0 * (s * 4.3).fract());
    assert_runs(State::Stable, 40.0, |s| 5000.0 * (s * 3.0).floor());
}

#[test]
fn next_to_no_samples_are_clean() {
    assert_eq!(
        Recording::default()
            .judge(Unit::Bytes, Bounds::default())
            .state,
        State::Stable
    );
    assert_eq!(judge(0.2, |t| 1000.0 * t).state, State::Stable);
    assert_eq!(judge(20.0, |_| f64::NAN).state, State::Stable);
}
