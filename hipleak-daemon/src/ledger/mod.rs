//! Pairs acquires with releases.
