//! Which layer is blamed when several things grow at once.

use super::*;
use crate::catalog::Resource::{HipEvent, HsaSignal};
use crate::model::observation::Quantity::{Descriptors, Memory};

fn layer(process: &Process) -> Option<Layer> {
    Some(process.diagnosis.as_ref()?.layer)
}

#[test]
fn signals_are_blamed_for_a_death_only_if_they_can_account_for_it() {
    let death = |signals| {
        let mut host = Host::new();
        host.start(7, "a.service")
            .limit(Limit::CgroupMemory, Some(1), 700 * MIB);
        host.run(7, 600, |program, _| {
            program.acquire(HsaSignal, signals);
            program.add(Memory, 5 * MIB);
        });
        let report = host.oom_kill(7);
        (layer(&report), report.death.unwrap().resource)
    };
    assert_eq!(death(8), (Some(Layer::Heap), None));
    assert_eq!(death(5000), (Some(Layer::Runtime), Some(HsaSignal)));
}

#[test]
fn handles_that_are_never_destroyed_do_not_balance() {
    let mut host = Host::new();
    host.start(7, "a.service");
    host.run(7, 450, |program, _| {
        program.acquire(HipEvent, 2);
        program.acquire(HsaSignal, 5);
    });
    assert_eq!(layer(host.process(7)), Some(Layer::Application));
}

#[test]
fn descriptors_are_put_down_to_whoever_opens_them() {
    for (owner, expected) in [
        (Some(Owner::Program), Some(Layer::Application)),
        (Some(Owner::Driver), Some(Layer::BelowRuntime)),
        (None, None),
    ] {
        let mut host = Host::new();
        host.start(7, "a.service")
            .limit(Limit::Descriptors, None, 1024)
            .owner = owner;
        assert!(
            host.run(7, 400, |program, _| program.add(Descriptors, 10))
                .is_some()
        );
        assert_eq!(layer(host.process(7)), expected);
    }
}
