//! The `hipleak` command.

fn main() {}
