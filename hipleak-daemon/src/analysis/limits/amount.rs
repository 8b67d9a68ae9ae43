//! One amount that a process is charged with, its past, and its alarms.

use serde::{Deserialize, Serialize};

use super::alarm::Alarm;
use super::{Input, Room};
use crate::analysis::growth::{Growth, Reading, Statistic, Timeline, Trend};
use crate::analysis::level::gauge;
use crate::analysis::thresholds::{
    FORECAST_NOTICE, HORIZON, NEGLIGIBLE, PAGE, PAGE_NOTICE, REPEAT_NOTICE, UNEVEN, WARM_UP,
    WARNING, WARNING_NOTICE,
};
use crate::model::{Forecast, Limit, Outlook, Point, Unit};

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Amount {
    #[serde(alias = "amount")]
    pub value: u64,
    unit: Unit,
    trend: Trend,
    /// What was left under its nearest limit, and what the process had taken in.
    context: Timeline<(Option<u64>, Input)>,
    page: Option<Alarm>,
    warning: Option<Alarm>,
    /// As of the last judgement, if it grows.
    #[serde(skip)]
    room: Option<Room>,
    #[serde(skip)]
    pub forecast: Option<Forecast>,
}

/// What else bears on the alarms of an amount.
#[derive(Clone, Copy)]
pub struct Circumstances {
    /// Whether it grows as it did before its predecessor died.
    pub is_repeat: bool,
    /// Whether its growth is known to end in time: a start-up's, or one that did so last time.
    pub will_level_off: bool,
    /// Whether the process's allocations are refused.
    pub is_failing: bool,
}

impl Amount {
    /// `left` is under its nearest limit.
    pub fn observe(&mut self, reading: Reading, unit: Unit, left: Option<u64>, input: Input) {
        (self.value, self.unit) = (gauge(reading.value), unit);
        if self.trend.observe(reading, Statistic::Mean).is_some() {
            self.context.push(self.trend.now(), (left, input));
        }
    }

    /// Raises or ends its alarms. It has a `room` while it rises towards a known limit.
    pub fn judge(&mut self, room: Option<Room>, known: Circumstances) {
        self.room = room;
        let Some(room) = &room else {
            (self.page, self.warning, self.forecast) = (None, None, None);
            return;
        };
        let (now, unit, is_used_up) = (self.trend.now(), self.unit, room.is_used_up());
        let is_excused = |rise: &Growth| {
            let will_end = known.will_level_off || self.is_load(rise);
            !(room.is_cause && self.is_own(rise)) || (will_end && !is_used_up && !known.is_repeat)
        };
        let due = |qualifies: &dyn Fn(&Growth) -> bool, notice| {
            let rises = self.trend.rises().iter().rev().filter(|it| qualifies(it));
            let mut alarms = rises.filter_map(|rise| Alarm::due(rise, notice, room, now));
            alarms.find(|alarm| !is_excused(&alarm.growth))
        };
        let page = if known.is_repeat {
            due(&|_| true, REPEAT_NOTICE)
        } else {
            // A process outlives the end of its descriptors or mappings, and then fails unseen.
            let has_run_out = is_used_up && unit == Unit::Objects;
            due(&|rise| has_run_out || rise.meets(&PAGE, unit), PAGE_NOTICE)
        };
        let warning = due(&|rise| rise.meets(&WARNING, unit), WARNING_NOTICE);
        self.page = Alarm::next(self.page, page, room, known.is_failing, now);
        self.warning = Alarm::next(self.warning, warning, room, known.is_failing, now);
        self.forecast = self.foresee(room);
    }

    pub fn page(&self) -> Option<Limit> {
        Some(self.page?.limit)
    }

    pub fn warning(&self) -> Option<Limit> {
        Some(self.warning?.limit)
    }

    /// Its growth: that of its page, else the present one, else an uneven one that could page.
    pub fn growth(&self) -> Option<Growth> {
        let mut rises = self.trend.rises().iter();
        (self.page.map(|page| page.growth))
            .or(self.trend.growth())
            .or(self.warning.map(|warning| warning.growth))
            .or_else(|| rises.rfind(|it| it.meets(&UNEVEN, self.unit)).copied())
    }

    /// Its growth, else any rise.
    pub fn any_rise(&self) -> Option<Growth> {
        self.growth().or(self.trend.rises().last().copied())
    }

    /// Whether a rise came with about as much input, and is no longer than a load.
    pub fn is_load(&self, rise: &Growth) -> bool {
        let explains = |(first, last, seconds): (&(_, Input), &(_, Input), f64)| {
            last.1.explains(&first.1, rise.per_second * seconds)
        };
        rise.span <= WARM_UP && self.context.over(rise.span).is_some_and(explains)
    }

    /// Whether it has stood still below its limit for as long as the rise lasted that was paged.
    pub fn has_levelled_off(&self) -> bool {
        self.page
            .is_some_and(|page| page.quiet_for(self.trend.now()) >= page.growth.span)
            && self.room.is_some_and(|room| !room.is_used_up())
    }

    fn foresee(&self, room: &Room) -> Option<Forecast> {
        let present = self.growth().filter(|_| room.is_cause);
        let in_sight = present.and_then(|growth| Alarm::due(&growth, FORECAST_NOTICE, room, 0.0));
        let growth = self.page.or(in_sight).or(self.warning)?.growth;
        let seconds =
            |per_second| Some(room.seconds(&growth, per_second)).filter(|&it| it <= HORIZON);
        Some(Forecast {
            limit: room.limit,
            seconds: seconds(growth.per_second)?,
            earliest_seconds: seconds(growth.high),
            latest_seconds: seconds(growth.low),
            headroom: room.left,
        })
    }

    pub fn outlook(&self) -> Outlook {
        let could_reach = |(growth, room): (Growth, Room)| {
            room.is_cause && growth.high * HORIZON >= room.left as f64
        };
        if self.forecast.is_some() {
            Outlook::LimitInSight
        } else if self.trend.now() < WARM_UP
            || self.growth().zip(self.room).is_some_and(could_reach)
        {
            Outlook::TooEarly
        } else {
            Outlook::NoLimitInSight
        }
    }

    pub fn history(&self) -> &[Point] {
        self.trend.history()
    }

    /// Whether a rise took more than a negligible share of the headroom that went meanwhile.
    fn is_own(&self, rise: &Growth) -> bool {
        let Some(((Some(then), _), (Some(now), _), seconds)) = self.context.over(rise.span) else {
            return true;
        };
        rise.per_second * seconds >= NEGLIGIBLE * then.saturating_sub(*now) as f64
    }
}
