//! What a library file says about itself.
