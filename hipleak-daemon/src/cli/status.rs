//! `hipleak status`.
