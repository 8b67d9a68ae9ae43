//! hipleak with the programs that watch it: Prometheus, Alertmanager, and Grafana's schema.

mod crowd;
mod dashboard;
mod deaths;
mod incident;
mod rules;
mod sight;
mod support;
mod tls;
