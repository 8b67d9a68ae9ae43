//! What each GPU runtime acquires and releases, as tables.

mod resource;

pub use resource::{Resource, Runtime};
