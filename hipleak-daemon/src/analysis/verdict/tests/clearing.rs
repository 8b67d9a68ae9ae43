//! When a leak is over, and when it is only resting.

use super::{Life, assert_near};
use crate::analysis::thresholds::{DAY, HOUR, MINUTE};
use crate::model::{Cleared, State, Unit, Verdict};

fn leaker() -> Life {
    let mut life = Life::new(Unit::Objects, 30.0);
    assert_eq!(life.grow(25.0, 40.0 * MINUTE).state(), State::Leaking);
    life
}

#[test]
fn giving_half_back_clears_it() {
    let mut life = leaker();
    assert_eq!(
        life.jump(-20_000.0).rest(10.0 * MINUTE).state(),
        State::Leaking
    );
    assert_eq!(life.jump(-15_000.0).rest(MINUTE).state(), State::Stable);
    assert_eq!(
        life.detector.verdict(),
        Verdict::Cleared(Cleared::GivenBack)
    );
    assert_eq!(life.rest(3.0 * HOUR).calls(), 1);
}

#[test]
fn a_full_ring_clears_as_soon_as_it_turns_over() {
    let mut life = leaker();
    life.churn = 25.0;
    assert_eq!(life.rest(3.0 * MINUTE).state(), State::Stable);
    assert_eq!(
        life.detector.verdict(),
        Verdict::Cleared(Cleared::TurnedOver)
    );
    assert_eq!(life.rest(DAY).calls(), 1);
}

#[test]
fn the_usual_churn_or_a_finished_job_does_not_clear_a_leak_that_pauses() {
    for (churn, then) in [(20.0, 30.0), (500.0, 5000.0), (0.0, 0.0)] {
        let mut life = Life::new(Unit::Objects, 30.0);
        life.churn = churn;
        life.grow(25.0, 40.0 * MINUTE).churn = then;
        life.jump(50_000.0).rest(2.0 * MINUTE).jump(-50_000.0);
        assert_eq!(life.rest(30.0 * MINUTE).state(), State::Leaking, "{churn}");
    }
}

#[test]
fn a_floor_that_stays_flat_clears_after_an_hour_of_work() {
    let mut life = leaker();
    assert_eq!(life.rest(58.0 * MINUTE).state(), State::Leaking);
    assert!(
        matches!(life.detector.verdict(), Verdict::Resting(_, seconds) if seconds > 50.0 * MINUTE)
    );
    assert_eq!(life.rest(8.0 * MINUTE).state(), State::Stable);
    assert_eq!(life.rest(DAY).calls(), 1);
}

#[test]
fn an_idle_night_does_not_resolve_it() {
    // An idle server may still poll.
    for idle_load in [0.0, 0.1] {
        let mut life = leaker();
        for _ in 0..2 {
            life.load = idle_load;
            life.rest(14.0 * HOUR).load = 1.0;
            life.grow(25.0, 2.0 * HOUR);
        }
        assert_eq!((life.state(), life.calls()), (State::Leaking, 1));
    }
}

#[test]
fn a_flat_day_clears_it_and_a_clock_step_does_not() {
    let mut life = leaker();
    life.load = 0.0;
    life.at += 7.0 * DAY;
    assert_eq!(life.rest(23.0 * HOUR).state(), State::Leaking);
    assert_eq!(life.rest(1.2 * HOUR).state(), State::Stable);
}

#[test]
fn a_leak_that_moves_every_three_hours_does_not_flap() {
    let mut life = Life::new(Unit::Objects, MINUTE);
    for _ in 0..16 {
        life.rest(3.0 * HOUR).jump(500.0);
    }
    assert_eq!((life.state(), life.calls()), (State::Leaking, 1));
}

#[test]
fn a_daily_cycle_is_called_only_on_its_first_day() {
    let mut life = Life::new(Unit::Objects, 2.0 * MINUTE);
    for _ in 0..4 {
        life.grow(0.1, 12.0 * HOUR).grow(-0.1, 12.0 * HOUR);
    }
    assert_eq!((life.state(), life.calls()), (State::Stable, 1));

    // What outgrows the cycle is called again.
    assert_eq!(life.grow(2.0, 2.0 * HOUR).calls(), 2);
}

#[test]
fn a_cycle_that_was_seen_to_fall_is_not_called_but_what_outgrows_it_is() {
    let mut life = Life::new(Unit::Objects, 2.0 * MINUTE);
    life.jump(5000.0).grow(-0.1, 12.0 * HOUR);
    assert_eq!(life.grow(0.1, 12.0 * HOUR).calls(), 0);
    assert_eq!(life.grow(0.1, DAY).calls(), 1);
}

#[test]
fn a_flood_is_called_at_once_after_an_earlier_one_was_given_back() {
    let mut life = Life::new(Unit::Objects, 5.0);
    life.grow(3000.0, HOUR).value = 0.0;
    life.rest(HOUR).grow(3000.0, 5.0 * MINUTE);
    let calls = life.became(State::Leaking);
    assert_near(calls[1] - 2.0 * HOUR, calls[0], 0.1);
}
