//! The real `hipleak`, with real probes, on real runtime libraries. See `docs/testing.md`.
//!
//! Each test traces its own copy of the libraries, or runs in a PID namespace of its own.

mod containers;
mod counting;
mod endurance;
mod evidence;
mod exactness;
mod finding;
mod harm;
mod lifecycle;
mod selection;
mod startup;
mod support;
mod verdicts;
