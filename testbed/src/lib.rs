//! Real GPU runtimes on a null GPU, and the harness that tests hipleak on them.
