//! When a leak is called, and what must not move that.

use serde_json::Value;

use super::synthetic::{Dice, GIB};
use super::{Life, assert_near};
use crate::analysis::growth::Reading;
use crate::analysis::thresholds::{DAY, HOUR, MINUTE};
use crate::analysis::verdict::{Context, Detector};
use crate::model::{Sensitivity, State, Unit};

#[test]
fn a_steady_leak_is_growing_within_forty_seconds_and_says_why() {
    for rate in [1.0, 200.0, 4300.0] {
        let mut life = Life::new(Unit::Objects, 5.0);
        life.jump(-5000.0).rest(HOUR).grow(rate, MINUTE);
        let delay = life.became(State::Growing)[0] - HOUR;
        assert!((30.0..=40.0).contains(&delay), "{delay}");
        assert_near(life.rate(), rate, 0.01);
    }
    let mut life = Life::new(Unit::Objects, 5.0);
    assert_eq!(
        life.rest(MINUTE).detector.verdict().to_string(),
        "The floor is not rising."
    );
    let reason = life.grow(4300.0, MINUTE).detector.verdict().to_string();
    assert!(
        reason.starts_with("The floor has risen at 4,300/s for 5"),
        "{reason}"
    );
    let reason = life
        .grow(4300.0, 9.0 * MINUTE)
        .detector
        .verdict()
        .to_string();
    assert!(
        reason.ends_with("objects in 10 min and keeps rising at 4,300/s."),
        "{reason}"
    );
}

#[test]
fn a_leak_is_called_at_about_the_same_time_at_any_sampling_interval() {
    for interval in [1.0, 5.0, 15.0, 60.0, 120.0] {
        let mut life = Life::new(Unit::Objects, interval);
        life.grow(10.0, 40.0 * MINUTE);
        assert_near(life.became(State::Leaking)[0], 24.0 * MINUTE, 0.15);
    }
}

#[test]
fn a_flood_is_called_within_three_minutes_at_any_age_from_30_s_samples() {
    let mut life = Life::new(Unit::Objects, 30.0);
    for older in [0.0, MINUTE, HOUR, 14.0 * DAY] {
        life.jump(24_600.0).rest(older);
        for onset_to_sample in [0.0, 1.0, 15.0, 29.0] {
            let mut flooded = life.clone();
            flooded.jump(3000.0 * onset_to_sample);
            flooded.grow(3000.0, 3.0 * MINUTE - onset_to_sample);
            assert_eq!(flooded.state(), State::Leaking, "at {}", life.at);
        }
    }
}

#[test]
fn three_jumps_are_not_even_growth_and_four_are_no_leak() {
    let mut life = Life::new(Unit::Objects, 5.0);
    for _ in 0..3 {
        life.rest(10.0 * MINUTE).jump(24_600.0);
    }
    assert_eq!(life.clone().rest(HOUR).changes, []);
    assert_eq!(
        life.rest(10.0 * MINUTE).jump(24_600.0).rest(HOUR).calls(),
        0
    );
}

#[test]
fn weights_that_load_for_a_quarter_of_an_hour_only_grow() {
    for (unit, rate) in [(Unit::Bytes, GIB), (Unit::Objects, 20.0)] {
        let mut life = Life::new(unit, 5.0);
        assert_eq!(life.grow(rate, 15.0 * MINUTE).state(), State::Growing);
        assert_eq!(life.rest(HOUR).state(), State::Stable);
        assert_eq!(life.calls(), 0);
    }
}

#[test]
fn the_sawtooth_of_a_known_pool_is_no_leak_but_what_outgrows_it_is() {
    for copies_per_second in [0.05, 0.1, 0.4] {
        let calls = [0.0, 1128.0].map(|pool| {
            let mut life = Life::new(Unit::Objects, MINUTE);
            life.pool = pool;
            for _ in 0..3 {
                life.grow(copies_per_second, 1000.0 / copies_per_second)
                    .value = 0.0;
            }
            let by_the_sawtooth = life.calls();
            life.grow(copies_per_second, 3000.0 / copies_per_second);
            (by_the_sawtooth, life.state())
        });
        assert_eq!(calls, [(1, State::Leaking), (0, State::Leaking)]);
    }
}

#[test]
fn a_leak_that_slows_with_its_load_is_called_but_a_cache_that_slows_is_not() {
    let calls = [true, false].map(|follows_the_load| {
        let mut life = Life::new(Unit::Objects, 15.0);
        for share in [0.8, 0.7, 1.0, 0.6, 0.4, 0.3, 0.3] {
            life.load = if follows_the_load { share } else { 1.0 };
            life.grow(share, 4.0 * MINUTE);
        }
        life.calls()
    });
    assert_eq!(calls, [1, 0]);
}

#[test]
fn sensitivity_halves_or_doubles_the_wait() {
    let [high, normal, low] = [Sensitivity::High, Sensitivity::Normal, Sensitivity::Low].map(|s| {
        let mut life = Life::new(Unit::Objects, 15.0);
        life.sensitivity = s;
        life.grow(10.0, HOUR).became(State::Leaking)[0]
    });
    assert_near(high, normal / 2.0, 0.15);
    assert_near(low, normal * 2.0, 0.15);
}

#[test]
fn gaps_suspends_and_clock_steps_do_not_move_a_call() {
    let mut start = Life::new(Unit::Objects, 10.0);
    start.grow(10.0, 12.0 * MINUTE);
    let wait = |life: &mut Life| {
        let from = life.at;
        life.grow(10.0, HOUR).became(State::Leaking)[0] - from
    };
    let undisturbed = wait(&mut start.clone());
    for (step, leaked_meanwhile) in [(HOUR, 36_000.0), (30.0 * DAY, 0.0), (-DAY, 0.0)] {
        let mut life = start.clone();
        life.at += step;
        assert_near(wait(life.jump(leaked_meanwhile)), undisturbed, 0.1);
        assert_near(life.rate(), 10.0, 0.02);
        assert!(life.detector.history().is_sorted_by(|a, b| a.0 <= b.0));
    }
}

#[test]
fn a_clock_step_does_not_stretch_a_warm_up_into_a_leak() {
    let mut life = Life::new(Unit::Objects, 5.0);
    for _ in 0..5 {
        life.grow(50.0, 3.0 * MINUTE).at += 3.0 * MINUTE;
    }
    assert_eq!(life.rest(HOUR).calls(), 0);
}

#[test]
fn a_corrected_level_is_no_step_and_no_cure() {
    let mut life = Life::new(Unit::Objects, 5.0);
    life.grow(3000.0, 5.0 * MINUTE);
    for delta in [5e6, -6e6] {
        let first = life.detector.history()[0].1;
        life.detector.shift(delta);
        assert_near(life.detector.history()[0].1, first + delta, 0.0);
        assert_eq!(
            life.jump(delta).grow(3000.0, MINUTE).state(),
            State::Leaking
        );
        assert_near(life.rate(), 3000.0, 0.01);
    }
    assert_eq!(life.calls(), 1);
}

#[test]
fn samples_that_are_not_numbers_change_nothing() {
    let mut life = Life::new(Unit::Objects, 5.0);
    let before = life.grow(3000.0, 5.0 * MINUTE).detector.verdict();
    for (at, value) in [
        (f64::NAN, 0.0),
        (400.0, f64::NAN),
        (400.0, f64::NEG_INFINITY),
    ] {
        let cpu_seconds = Some(f64::NAN);
        let sample = Reading {
            at,
            value,
            cpu_seconds,
        };
        life.detector
            .observe(sample, Context::default(), Sensitivity::Normal);
    }
    assert_eq!(life.detector.verdict(), before);
}

fn stored(detector: &Detector) -> Value {
    serde_json::to_value(detector).unwrap()
}

#[test]
fn a_series_stays_small() {
    let points = |life: &Life| {
        let trend = &stored(&life.detector)["trend"];
        [&trend["buckets"], &trend["history"]["points"]].map(|list| list.as_array().unwrap().len())
    };
    let mut life = Life::new(Unit::Objects, MINUTE);
    assert_eq!(points(life.jump(64.0).rest(DAY)), [1, 2]);

    let [floor, history] = points(life.grow(1.0, 2.0 * DAY));
    assert!(
        floor <= 160 && (50..=120).contains(&history),
        "{floor}, {history}"
    );
    let history = life.detector.history();
    assert_eq!(history[0], (0.0, 64.0));
    assert_eq!(
        history.last(),
        Some(&(life.at - MINUTE, life.value - MINUTE))
    );
}

#[test]
fn a_stored_detector_carries_on_where_it_was() {
    let mut life = Life::new(Unit::Objects, 15.0);
    life.grow(0.1, 30.0 * MINUTE);
    let mut restored = life.clone();
    restored.detector = serde_json::from_str(&stored(&life.detector).to_string()).unwrap();
    assert_eq!(
        restored.grow(0.1, HOUR).changes,
        life.grow(0.1, HOUR).changes
    );
    assert_eq!(restored.calls(), 1);
}

#[test]
fn a_damaged_detector_still_answers() {
    fn damage(value: &mut Value, dice: &mut Dice) {
        match value {
            Value::Number(_) if dice.between(0.0, 1.0) < 0.3 => {
                *value = dice
                    .pick(&[0.0, -1.0, 1e-300, 77.0, f64::MAX, f64::MIN])
                    .into();
            }
            Value::Array(items) => items.iter_mut().for_each(|item| damage(item, dice)),
            Value::Object(fields) => fields.values_mut().for_each(|item| damage(item, dice)),
            _ => {}
        }
    }
    let mut life = Life::new(Unit::Objects, 5.0);
    life.grow(3000.0, 10.0 * MINUTE);
    for seed in 0..100 {
        let (mut value, mut damaged) = (stored(&life.detector), life.clone());
        damage(&mut value, &mut Dice::new(seed));
        damaged.detector = serde_json::from_value(value).unwrap();
        damaged.grow(3000.0, 10.0 * MINUTE);
        assert!(damaged.detector.verdict().to_string().ends_with('.'));
        assert!(damaged.detector.history().len() <= 120);
    }
}
