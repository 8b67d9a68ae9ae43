//! Which entry points of one library to probe.

use std::collections::BTreeMap;

use hipleak_common::Action;

use super::{EntryPoint, Resource, Runtime, numbered};

/// The probes for one library. A resource is counted whole or not at all.
#[derive(Debug)]
pub struct Plan {
    /// The entry points to probe, by number.
    pub probes: Vec<(u32, &'static EntryPoint)>,
    /// Resources that the library can acquire but that cannot be counted, and why.
    pub disabled: BTreeMap<Resource, String>,
}

impl Plan {
    /// Plans for a library of `runtime` that `defines` some of the catalog's symbols.
    pub fn new(runtime: Runtime, defines: impl Fn(&str) -> bool) -> Self {
        let mut probes: Vec<_> = numbered()
            .filter(|(_, entry)| entry.resource().runtime() == runtime && defines(entry.symbol))
            .collect();
        let acquires = |probes: &[(u32, &'static EntryPoint)]| -> Vec<&EntryPoint> {
            let entries = probes.iter().map(|&(_, entry)| entry);
            entries
                .filter(|entry| entry.rule.action == Action::Acquire)
                .collect()
        };

        let mut disabled = BTreeMap::new();
        for acquire in acquires(&probes) {
            if let Some(missing) = counterparts(acquire).find(|symbol| !defines(symbol)) {
                let reason = format!("the library exports {} but not {missing}", acquire.symbol);
                disabled.entry(acquire.resource()).or_insert(reason);
            }
        }
        probes.retain(|(_, entry)| {
            entry.family().is_none() || !disabled.contains_key(&entry.resource())
        });

        let families: Vec<_> = acquires(&probes)
            .into_iter()
            .map(EntryPoint::family)
            .collect();
        probes.retain(|(_, entry)| entry.family().is_none() || families.contains(&entry.family()));
        Self { probes, disabled }
    }
}

/// The calls without which the objects of `acquire` would be miscounted.
fn counterparts(acquire: &EntryPoint) -> impl Iterator<Item = &'static str> {
    let first = |resource: Resource, action| {
        let mut rows = resource.runtime().entry_points().iter();
        rows.find(|row| row.resource() == resource && row.rule.action == action)
    };
    let resource = acquire.resource();
    // OpenCL's retains cannot be done without; the other runtimes gained theirs later.
    let retain = first(resource, Action::Retain).filter(|_| resource.runtime() == Runtime::OpenCl);
    [
        first(resource, Action::Release),
        first(resource.min(resource.partner()), Action::Release),
        retain,
    ]
    .into_iter()
    .flatten()
    .map(|row| row.symbol)
    .chain(acquire.ended_by)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn symbols(plan: &Plan) -> Vec<&str> {
        plan.probes.iter().map(|(_, entry)| entry.symbol).collect()
    }

    #[test]
    fn a_complete_library_is_probed_whole() {
        for runtime in Runtime::ALL {
            let plan = Plan::new(runtime, |_| true);
            assert_eq!(plan.probes.len(), runtime.entry_points().len());
            assert!(plan.disabled.is_empty());
        }
    }

    #[test]
    fn a_hidden_release_switches_its_resource_off() {
        let plan = Plan::new(Runtime::Hip, |symbol| symbol != "hipEventDestroy");
        let reason = "the library exports hipEventCreate but not hipEventDestroy";
        assert_eq!(
            plan.disabled,
            [(Resource::HipEvent, reason.to_owned())].into()
        );
        assert!(!symbols(&plan).contains(&"hipEventCreateWithFlags"));
        assert!(symbols(&plan).contains(&"hipStreamCreate"));
    }

    #[test]
    fn a_variant_needs_its_own_release_and_a_shared_free_serves_two() {
        let disabled = |hidden| {
            Plan::new(Runtime::Hip, |symbol| symbol != hidden)
                .disabled
                .into_keys()
                .collect::<Vec<_>>()
        };
        assert_eq!(disabled("hipFreeAsync"), [Resource::HipDeviceMemory]);
        assert_eq!(
            disabled("hipFree"),
            [Resource::HipDeviceMemory, Resource::HipHostMemory]
        );
    }

    #[test]
    fn what_a_release_never_had_is_not_missed() {
        let plan = Plan::new(Runtime::Hip, |symbol| !symbol.starts_with("hipLibraryLoad"));
        assert!(plan.disabled.is_empty());
        assert!(!symbols(&plan).contains(&"hipLibraryUnload"));
    }
}
