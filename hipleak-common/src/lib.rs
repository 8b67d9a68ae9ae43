//! Types that the probes and the daemon share.
#![no_std]
