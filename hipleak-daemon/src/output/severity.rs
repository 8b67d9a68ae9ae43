//! The one word that sums a process up.

use crate::model::{Process, State};

/// How grave a process's case is. The first three are its [`State`], which knows only GPU objects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Severity {
    Stable,
    Growing,
    Leaking,
    /// Its own growth is about to reach a limit.
    Critical,
    /// It died of growth, or was OOM-killed.
    Died,
}

impl Severity {
    pub(crate) fn of(process: &Process) -> Self {
        if process.death.is_some() || process.ended.is_some_and(|end| end.oom_killed) {
            Self::Died
        } else if process.critical.is_some() {
            Self::Critical
        } else {
            process.state.into()
        }
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Stable => State::Stable.name(),
            Self::Growing => State::Growing.name(),
            Self::Leaking => State::Leaking.name(),
            Self::Critical => "critical",
            Self::Died => "died",
        }
    }
}

impl From<State> for Severity {
    fn from(state: State) -> Self {
        match state {
            State::Stable => Self::Stable,
            State::Growing => Self::Growing,
            State::Leaking => Self::Leaking,
        }
    }
}
