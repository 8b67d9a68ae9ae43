//! How much of a limit is left to each of the processes that use it up together.

use std::collections::BTreeMap;

use crate::analysis::growth::Growth;
use crate::analysis::thresholds::{MATERIAL, RESERVE};
use crate::model::Limit;
use crate::model::observation::{Headroom, Quantity};

/// One growing amount of one process, and a limit that it grows towards.
pub struct Claim {
    pub pid: u32,
    pub quantity: Quantity,
    pub amount: f64,
    pub growth: Growth,
    pub headroom: Headroom,
    /// The seconds since that was read.
    pub age: f64,
}

/// The first limit that an amount will reach.
#[derive(Clone, Copy, Debug)]
pub struct Room {
    pub limit: Limit,
    pub amount: f64,
    /// What is left under the limit, and the seconds since that was read.
    pub left: u64,
    age: f64,
    /// The part of that which this amount will take before its neighbours have taken the rest.
    part: f64,
    /// Whether it takes a material share of what any neighbour does.
    pub is_cause: bool,
}

impl Room {
    /// Until the peaks of a rise reach the limit, at a rate from its interval.
    pub fn seconds(&self, growth: &Growth, per_second: f64) -> f64 {
        let left = self.left as f64 - growth.peak_above(self.amount);
        (growth.seconds_to_add(self.part * left.max(0.0), per_second) - self.age).max(0.0)
    }

    /// Whether the process is at the limit, or nearly.
    pub fn is_used_up(&self) -> bool {
        self.left as f64 <= RESERVE * (self.amount + self.left as f64)
    }
}

/// The room of each claimed amount, by its process. `claims` come by process.
pub fn rooms(claims: &[Claim]) -> BTreeMap<(u32, Quantity), Room> {
    // Each claim, with the most that it can add before a narrower limit stops it.
    let mut pools = BTreeMap::<_, Vec<(&Claim, f64)>>::new();
    for own in claims.chunk_by(|a, b| a.pid == b.pid) {
        for claim in own {
            let Headroom { limit, pool, left } = claim.headroom;
            let narrower = (own.iter().filter(|other| other.quantity == claim.quantity))
                .filter(|other| other.headroom.left < left);
            let most = narrower
                .map(|other| other.headroom.left as f64)
                .fold(f64::INFINITY, f64::min);
            pools
                .entry((limit, pool.ok_or(claim.pid)))
                .or_default()
                .push((claim, most));
        }
    }
    let mut rooms = BTreeMap::<_, Room>::new();
    for members in pools.values() {
        for &(claim, _) in members {
            let room = room(claim, members);
            let nearest = rooms.entry((claim.pid, claim.quantity)).or_insert(room);
            if room.part * (room.left as f64) < nearest.part * (nearest.left as f64) {
                *nearest = room;
            }
        }
    }
    rooms
}

fn room(claim: &Claim, members: &[(&Claim, f64)]) -> Room {
    let (own, left) = (claim.growth, (claim.headroom.left as f64).max(1.0));
    // Neighbours count with their mean rate over this one's span. Otherwise one that loads a model
    // for some minutes would make an emergency of a slow old leak.
    let mut neighbours: Vec<_> = (members
        .iter()
        .filter(|(other, _)| !std::ptr::eq(*other, claim)))
    .map(|(Claim { growth, .. }, most)| {
        (growth.per_second * (growth.span / own.span).min(1.0), *most)
    })
    .collect();
    neighbours.sort_unstable_by(|a, b| (a.1 / a.0).total_cmp(&(b.1 / b.0)));
    let (mut rest, mut rate) = (
        left,
        own.per_second + neighbours.iter().map(|it| it.0).sum::<f64>(),
    );
    for &(stopping, most) in &neighbours {
        if rate * most < stopping * rest {
            (rest, rate) = (rest - most, (rate - stopping).max(own.per_second));
        }
    }
    let seconds = rest / rate;
    let taken = |&(rate, most): &(f64, f64)| (rate * seconds).min(most);
    Room {
        limit: claim.headroom.limit,
        amount: claim.amount,
        left: claim.headroom.left,
        age: claim.age,
        part: own.per_second * seconds / left,
        is_cause: neighbours
            .iter()
            .all(|it| own.per_second * seconds >= MATERIAL * taken(it)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::growth::tests::straight;

    fn claim(pid: u32, limit: Limit, pool: u64, left: u64, per_second: f64) -> Claim {
        Claim {
            pid,
            quantity: limit.counts()[0],
            amount: 0.0,
            growth: straight(per_second, 600.0),
            headroom: Headroom {
                limit,
                pool: Some(pool),
                left,
            },
            age: 0.0,
        }
    }

    /// The first limit of a process and the seconds until then, unless others use it up.
    fn end(claims: &[Claim], pid: u32) -> Option<(Limit, f64)> {
        let Claim {
            quantity, growth, ..
        } = claims.iter().find(|claim| claim.pid == pid)?;
        let room = rooms(claims)[&(pid, *quantity)];
        room.is_cause
            .then(|| (room.limit, room.seconds(growth, growth.per_second).round()))
    }

    #[test]
    fn processes_in_one_cgroup_use_it_up_together() {
        let claims = [(1, 7), (2, 7), (3, 8)]
            .map(|(pid, cgroup)| claim(pid, Limit::CgroupMemory, cgroup, 1000, 5.0));
        assert_eq!(end(&claims, 1), Some((Limit::CgroupMemory, 100.0)));
        assert_eq!(end(&claims, 3), Some((Limit::CgroupMemory, 200.0)));
    }

    #[test]
    fn a_neighbours_warm_up_makes_no_emergency_of_an_old_drip() {
        let mut claims = [(1, 1e3), (2, 5e7)]
            .map(|(pid, rate)| claim(pid, Limit::HostMemory, 0, 50_000_000_000, rate));
        claims[0].growth.span = 6.0 * 3600.0;
        assert_eq!(end(&claims, 1), None);
        assert_eq!(end(&claims, 2), Some((Limit::HostMemory, 1000.0)));
    }

    #[test]
    fn a_neighbour_counts_only_as_far_as_its_own_limit_lets_it_grow() {
        let claims = [
            claim(1, Limit::HostMemory, 0, 10_000, 1.0),
            claim(2, Limit::HostMemory, 0, 10_000, 100.0),
            claim(2, Limit::CgroupMemory, 7, 1000, 100.0),
        ];
        assert_eq!(end(&claims, 1), Some((Limit::HostMemory, 9000.0)));
        assert_eq!(end(&claims, 2), Some((Limit::CgroupMemory, 10.0)));
    }

    #[test]
    fn only_the_nearest_limit_on_memory_is_named() {
        let claims = [
            claim(1, Limit::HostMemory, 0, 5000, 10.0),
            claim(1, Limit::CgroupMemory, 1, 3000, 10.0),
            claim(1, Limit::CgroupMemory, 2, 4000, 10.0),
        ];
        assert_eq!(end(&claims, 1), Some((Limit::CgroupMemory, 300.0)));
    }
}
