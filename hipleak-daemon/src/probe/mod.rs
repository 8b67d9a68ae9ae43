//! Loads, attaches and drains the probes.
