//! `hipleak report`.
