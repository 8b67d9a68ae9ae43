//! Unwinds and names stacks.
