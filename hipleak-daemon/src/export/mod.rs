//! Renders a snapshot: metrics, pages, reports and the terminal.
