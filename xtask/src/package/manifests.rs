//! Fills in the Containerfile and the Kubernetes objects.

use std::path::Path;

use anyhow::Result;

use super::{VERSION, put, source};

pub fn write(dist: &Path) -> Result<()> {
    put(&dist.join("Containerfile"), template("Containerfile")?)?;
    put(
        &dist.join("kubernetes-daemonset.yaml"),
        template("kubernetes/daemonset.yaml")?,
    )?;
    let rules = prometheus_rule(&source("dashboards/alerts.yml")?)?;
    let monitoring = template("kubernetes/podmonitor.yaml")? + "---\n" + &rules;
    put(&dist.join("kubernetes-monitoring.yaml"), monitoring)
}

fn template(name: &str) -> Result<String> {
    Ok(source(Path::new("packaging").join(name))?.replace("@VERSION@", VERSION))
}

/// A rule object's `spec` is a Prometheus rule file, indented.
fn prometheus_rule(rules: &str) -> Result<String> {
    let mut object = template("kubernetes/prometheusrule.yaml")?;
    for line in rules.lines().filter(|&line| line != "---") {
        object.extend([if line.is_empty() { "" } else { "  " }, line, "\n"]);
    }
    Ok(object)
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    #[test]
    fn the_rule_object_holds_exactly_the_alert_rules() {
        let rules = source("dashboards/alerts.yml").unwrap();
        let object: Value = serde_norway::from_str(&prometheus_rule(&rules).unwrap()).unwrap();
        assert_eq!(object["kind"], "PrometheusRule");
        assert_eq!(
            object["spec"],
            serde_norway::from_str::<Value>(&rules).unwrap()
        );
    }

    #[test]
    fn the_image_sets_only_variables_that_serve_reads() {
        let settings = crate::package::settings::render(&hipleak_daemon::cli::command());
        let containerfile = template("Containerfile").unwrap();
        let assigned = containerfile
            .split_whitespace()
            .filter_map(|word| word.split_once('='));
        let names: Vec<_> = assigned
            .filter(|(name, _)| name.starts_with("HIPLEAK_"))
            .collect();
        assert!(!names.is_empty());
        for (name, _) in names {
            assert!(
                settings.contains(&format!("\n#{name}=")),
                "serve does not read {name}"
            );
        }
    }
}
