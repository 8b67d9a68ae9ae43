//! Whether a process's own growth is about to reach a limit, which is what pages.

use super::process::Tracked;
use super::workloads::Record;
use crate::analysis::steady::RESERVE;
use crate::model::observation::Quantity;
use crate::model::{Forecast, Limit};

/// It stays critical for so many seconds after the rule last held, so that a lull is no cure.
const HOLD: f64 = 60.0;
/// A process that repeats its predecessor's death is paged for so many seconds ahead.
const NOTICE_OF_A_REPEAT: f64 = 3600.0;
/// A smaller rise nears a limit only if a neighbour has filled it, perhaps one that has just died.
const LEAST_BYTES: f64 = 4.0 * 1024.0 * 1024.0;

#[derive(Clone, Copy, Default)]
pub struct Critical {
    pub limit: Option<Limit>,
    until: f64,
}

impl Critical {
    /// `record` is what the workload's earlier processes did.
    pub(super) fn next(self, process: &Tracked, record: Option<&Record>, now: f64) -> Self {
        let is_due = |next: &&Forecast| {
            (next.limit.counts().iter())
                .any(|&quantity| is_imminent(process, record, quantity, next))
        };
        let limit = process.forecasts.iter().find(is_due).map(|next| next.limit);
        match limit.or_else(|| process.has_run_out(now)) {
            limit @ Some(_) => Self {
                limit,
                until: now + HOLD,
            },
            None if now < self.until => self,
            None => Self::default(),
        }
    }
}

fn is_imminent(
    process: &Tracked,
    record: Option<&Record>,
    quantity: Quantity,
    next: &Forecast,
) -> bool {
    let Some(figure) = process.footprint.figures.get(&quantity) else {
        return false;
    };
    if record.is_some_and(|record| record.is_repeated_in(quantity, process)) {
        return next.seconds <= NOTICE_OF_A_REPEAT;
    }
    let (amount, left) = (figure.amount as f64, next.headroom as f64);
    let has_reserve = left >= RESERVE * (amount + left);
    let levels_off =
        record.is_some_and(|record| record.levelled_above(quantity, amount, amount + left));
    figure.threat.is_some_and(|rise| {
        let is_slight = quantity.is_in_bytes() && rise.per_second * rise.span < LEAST_BYTES;
        let is_excused = has_reserve && (rise.is_load || levels_off);
        next.seconds <= rise.notice() && !is_slight && !is_excused
    })
}
