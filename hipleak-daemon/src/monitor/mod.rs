//! The loop that owns the state.
