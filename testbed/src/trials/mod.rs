//! Endurance trials, which the benchmark runs at full size and the tests at a small one.

mod kills;
mod load;
mod soak;
mod usage;

pub use kills::kill_at_random;
pub use load::Load;
pub use soak::{Soak, soak};
pub use usage::Usage;
