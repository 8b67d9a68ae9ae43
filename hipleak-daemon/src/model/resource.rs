//! One process's use of one resource.

use serde::{Deserialize, Serialize};

use super::{Finding, Rise, Verdict};
use crate::catalog::Resource;

/// The verdict. Its number is the value of `hipleak_leak_state`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// The floor is not rising.
    #[default]
    Stable = 0,
    /// The floor has risen throughout the last half minute or longer. This never alerts.
    Growing = 1,
    /// The floor keeps rising, without slowing.
    Leaking = 2,
}

impl State {
    /// Its name in reports and logs.
    pub fn name(self) -> &'static str {
        match self {
            Self::Stable => "stable",
            Self::Growing => "growing",
            Self::Leaking => "leaking",
        }
    }
}

/// How far a level can be trusted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Accuracy {
    /// Every call was counted.
    #[default]
    Exact,
    /// Found late, then corrected by a scan of the signal pool.
    Scanned,
    /// Growth is exact, but objects from before the attach or a bulk release may be missing.
    LowerBound,
    /// The handle table was full, or calls were counted on entry only.
    Inexact,
    /// Calls in either direction were missed while its probes were paused.
    Estimated,
}

impl Accuracy {
    /// The value of the `accuracy` label.
    pub fn name(self) -> &'static str {
        match self {
            Self::Exact => "exact",
            Self::Scanned => "scanned",
            Self::LowerBound => "lower_bound",
            Self::Inexact => "inexact",
            Self::Estimated => "estimated",
        }
    }
}

/// A moment in Unix seconds, and a value then.
pub type Point = (f64, f64);

/// The counts, verdict and call sites of one resource in one process.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ResourceUse {
    /// The resource.
    pub resource: Resource,
    /// Objects live now.
    pub outstanding: u64,
    /// Their size, for resources that have one.
    pub outstanding_bytes: Option<u64>,
    /// Successful acquires seen.
    pub acquired: u64,
    /// Releases seen.
    pub released: u64,
    /// How far `outstanding` can be trusted.
    pub accuracy: Accuracy,
    /// Whether its count is paused at present, as for the overhead budget or a debugger.
    pub throttled: bool,
    /// For how long its calls were missed in such pauses, in all.
    pub paused_seconds: f64,
    /// The worse of the verdicts on objects and on bytes.
    pub state: State,
    /// Why, in one sentence.
    pub reason: Finding<Verdict>,
    /// How fast the floor of the objects rises; zero where it does not.
    pub growth_per_second: f64,
    /// The same for the bytes.
    pub bytes_growth_per_second: Option<f64>,
    /// The rise of the objects in full.
    #[serde(default)]
    pub rise: Option<Rise>,
    /// The same for the bytes.
    #[serde(default)]
    pub bytes_rise: Option<Rise>,
    /// The growth of the process's memory divided by the growth of these objects.
    pub memory_per_object: Option<f64>,
    /// How old the outstanding objects are, youngest bucket first. Empty without samples.
    pub ages: Vec<AgeBucket>,
    /// Where the outstanding objects were made, largest share first.
    pub sites: Vec<Site>,
    /// The objects' past, oldest first.
    pub history: Vec<Point>,
    /// The bytes' past; empty for resources without a size.
    pub bytes_history: Vec<Point>,
}

/// The objects older than those of the previous bucket, up to an age.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct AgeBucket {
    /// The upper bound in seconds; the last bucket has none.
    pub under_seconds: Option<u64>,
    /// Their estimated part of the outstanding objects.
    pub share: f64,
}

/// One stack that made objects which are still outstanding.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Site {
    /// Its estimated part of the outstanding objects.
    pub share: f64,
    /// Its estimated part of the outstanding bytes, for resources that have a size.
    pub bytes_share: Option<f64>,
    /// How many sampled objects the estimate rests on.
    pub samples: u32,
    /// The age of its youngest survivor. A start-up pool's is old; a leak's stays young.
    pub newest_age_seconds: f64,
    /// The stack, innermost first, beginning with the call that made the object.
    pub frames: std::sync::Arc<[Frame]>,
}

/// One frame of a stack.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Frame {
    /// The function, where a symbol covers the address or the caller's `call` names it.
    pub function: Option<String>,
    /// The file name of the module, or `[unknown]`.
    pub module: String,
    /// The module's GNU build id, in hex.
    pub build_id: Option<String>,
    /// The address within the module, as `addr2line` takes it. None for a frame that left the
    /// stack by a tail jump.
    pub offset: Option<u64>,
    /// The source file, from the interpreter or from debug information.
    #[serde(default)]
    pub file: Option<String>,
    /// The line in that file.
    #[serde(default)]
    pub line: Option<u32>,
}

impl Frame {
    /// The `module` of a frame of the Python interpreter's own stack.
    pub const PYTHON: &str = "[python]";
    /// The `module` of the page fault or system call that a stack of host memory begins with.
    pub const KERNEL: &str = "[kernel]";
}
