//! Everything read from `/proc` and `/sys`, behind movable roots.
