//! Finds the runtime libraries that processes map.
