//! A warning or a page, from when it is due until its cause is gone.

use serde::{Deserialize, Serialize};

use super::Room;
use crate::analysis::growth::Growth;
use crate::analysis::thresholds::{CLEARLY, DAY, MATERIAL, NEGLIGIBLE, Notice};
use crate::model::Limit;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Alarm {
    pub limit: Limit,
    /// The rise that was last due. It stands through a lull, in which no window may show one.
    pub growth: Growth,
    notice: Notice,
    /// The last new high, and when that was on the series' clock.
    top: f64,
    top_at: f64,
}

impl Alarm {
    /// One for this rise, if its limit is near enough.
    pub fn due(growth: &Growth, notice: Notice, room: &Room, now: f64) -> Option<Self> {
        let alarm = Self {
            limit: room.limit,
            growth: *growth,
            notice,
            top: room.amount,
            top_at: now,
        };
        alarm.is_within(1.0, room).then_some(alarm)
    }

    /// What becomes of an alarm after a sample. `is_failing` is whether allocations are refused.
    pub fn next(
        before: Option<Self>,
        due: Option<Self>,
        room: &Room,
        is_failing: bool,
        now: f64,
    ) -> Option<Self> {
        let Some(before) = before else { return due };
        let mut alarm = Self {
            limit: room.limit,
            top: before.top,
            top_at: before.top_at,
            ..due.unwrap_or(before)
        };
        if room.amount >= alarm.top + NEGLIGIBLE * alarm.growth.gain {
            (alarm.top, alarm.top_at) = (room.amount, now);
        }
        let is_lull = alarm.quiet_for(now) < (CLEARLY * alarm.growth.span).min(DAY);
        // A raised limit or freed memory ends it at once. The margin keeps it from flapping.
        let holds =
            alarm.is_within(1.0 + MATERIAL, room) && (is_lull || is_failing || room.is_used_up());
        (due.is_some() || holds).then_some(alarm)
    }

    /// The seconds since its last new high.
    pub fn quiet_for(&self, now: f64) -> f64 {
        now - self.top_at
    }

    fn is_within(&self, margin: f64, room: &Room) -> bool {
        let Self { growth, notice, .. } = self;
        let reach = notice.reach * growth.held(room.amount) / growth.per_second;
        room.seconds(growth, growth.per_second) <= margin * reach.min(notice.seconds)
    }
}
