//! Judges the amounts of a process, with all else that is known of it and of its workload.

use std::collections::BTreeMap;

use super::process::Tracked;
use super::workloads::Record;
use crate::analysis::limits::{Amount, Circumstances, Room};
use crate::analysis::thresholds::{MATERIAL, WARM_UP};
use crate::model::observation::Quantity;
use crate::model::{State, Unit};

/// `record` is what the workload's earlier processes did. `age` is the process's, in seconds.
pub(super) fn judge(
    process: &mut Tracked,
    rooms: &BTreeMap<(u32, Quantity), Room>,
    record: Option<&Record>,
    age: f64,
    now: f64,
) {
    // A server captures a graph for each batch size as it starts, and each keeps some memory.
    let captures_graphs = age <= MATERIAL * WARM_UP
        && (process.meters.iter())
            .any(|(it, meter)| it.is_graph() && meter.state_in(Unit::Objects) == State::Growing);
    for quantity in Quantity::ALL {
        let room = rooms.get(&(process.id.pid, quantity)).copied();
        let levelled_before = |(record, room): (&Record, Room)| {
            record.levelled_above(quantity, room.amount, room.amount + room.left as f64)
        };
        let circumstances = Circumstances {
            is_repeat: record.is_some_and(|record| record.is_repeated_in(quantity, process)),
            will_level_off: captures_graphs || record.zip(room).is_some_and(levelled_before),
            is_failing: process.refusals.latest(now).is_some(),
        };
        if let Some(amount) = process.footprint.amounts.get_mut(&quantity) {
            amount.judge(room, circumstances);
        }
    }
    // The evidence of the rise expires, and the failures may go on.
    let behind = |refused| process.evidence.as_ref()?.limit_behind(refused);
    let refused = process.refusals.persistent(now);
    process.run_out = refused.and_then(|refused| process.run_out.or(behind(refused)));
    let paged = process.footprint.nearest_alarm(Amount::page);
    process.critical = paged.or(process.run_out);
    process.forecasts = process.footprint.forecasts();
    process.warning = process.footprint.nearest_alarm(Amount::warning);
}
