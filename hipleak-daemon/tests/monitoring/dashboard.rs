//! The dashboard's form. `incident` runs its queries.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;

use hipleak_testbed::{cache, tools};
use serde_json::Value;

use crate::support::read_shipped;

const PATH: &str = "dashboards/hipleak.json";

fn dashboard() -> Value {
    serde_json::from_str(&read_shipped(PATH)).unwrap()
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().unwrap().iter()
}

fn panels(dashboard: &Value) -> impl Iterator<Item = &Value> {
    items(&dashboard["panels"]).filter(|panel| panel["type"] != "row")
}

/// Every query of a panel or a variable, after its title, as if this process were chosen.
pub fn queries(host: &str, pid: &str) -> Vec<(String, String)> {
    let dashboard = dashboard();
    let of_panels = panels(&dashboard).flat_map(|panel| {
        let expressions = items(&panel["targets"]).map(|target| target["expr"].as_str().unwrap());
        expressions.map(|expression| (&panel["title"], expression.to_owned()))
    });
    let of_variables = items(&dashboard["templating"]["list"])
        .filter(|variable| variable["type"] == "query")
        .map(|variable| {
            let call = variable["query"].as_str().unwrap();
            let arguments = call.strip_prefix("label_values(").unwrap();
            let (series, label) = arguments.trim_end_matches(')').rsplit_once(", ").unwrap();
            // A series without the label has no partner on the right.
            let query = format!(r#"{series} and on ({label}) {{{label}!=""}}"#);
            (&variable["label"], query)
        });
    let values = [
        ("$job", ".+"),
        ("$instance", ".+"),
        ("$host", host),
        ("$pid", pid),
        ("$__rate_interval", "1m"),
        ("$__range", "6h"),
    ];
    let fill = |query: String, (name, value): &(&str, &str)| query.replace(name, value);
    (of_panels.chain(of_variables))
        .map(|(title, query)| {
            (
                title.as_str().unwrap().into(),
                values.iter().fold(query, fill),
            )
        })
        .collect()
}

/// What Grafana's dashboard-linter asks for.
#[test]
fn it_follows_the_mixin_conventions() {
    let dashboard = dashboard();
    assert_eq!(dashboard["editable"], false);
    let variables: Vec<_> = items(&dashboard["templating"]["list"]).collect();
    assert_eq!(variables[0]["type"], "datasource");
    for (variable, name) in variables[1..].iter().zip(["job", "instance"]) {
        assert_eq!(variable["name"], name);
        assert!(variable["multi"] == true && variable["allValue"] == ".+");
    }
    let mut ids = BTreeSet::new();
    for panel in panels(&dashboard) {
        let title = &panel["title"];
        assert!(ids.insert(panel["id"].as_u64().unwrap()), "{title}");
        let unit = &panel["fieldConfig"]["defaults"]["unit"];
        for text in [
            title,
            &panel["description"],
            unit,
            &panel["targets"][0]["expr"],
        ] {
            assert!(text.as_str().is_some_and(|t| !t.is_empty()), "{title}");
        }
        assert_eq!(panel["datasource"]["uid"], "${datasource}", "{title}");
        for target in items(&panel["targets"]) {
            let query = target["expr"].as_str().unwrap();
            let count = |pattern| query.matches(pattern).count();
            let filtered = count(r#"{job=~"$job", instance=~"$instance""#);
            assert_eq!(filtered, count("hipleak_") + count("up{"), "{query}");
            let rates = count("rate(") + count("increase(");
            assert_eq!(rates, count("_total{"), "{query}");
            assert!(rates <= count("[$__rate_interval]") + count("[$__range]"));
        }
    }
}

/// What TypeScript has against `json` as a dashboard.
fn schema_errors(json: &str) -> String {
    let scratch = cache::scratch().unwrap();
    let path = |name| scratch.path().join(name);
    symlink(tools::node_modules().unwrap(), path("node_modules")).unwrap();
    // Only a literal has its unknown keys refused; an imported file would not.
    let types = include_str!("dashboard.ts");
    let source = format!("{types}\nexport const dashboard: Dashboard = {json};");
    fs::write(path("check.ts"), source).unwrap();
    let options = "--noEmit --strict --skipLibCheck --target es2022 --module preserve check.ts";
    let mut tsc = tools::tsc().unwrap();
    tsc.current_dir(&scratch).args(options.split(' '));
    let output = tsc.output().unwrap();
    let errors = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_eq!(output.status.success(), errors.is_empty(), "{errors}");
    errors
}

#[test]
#[ignore = "needs Node.js and Grafana's schema; run cargo xtask test"]
fn it_fits_grafanas_schema_and_a_misspelt_copy_does_not() {
    let json = read_shipped(PATH);
    assert_eq!(schema_errors(&json), "");

    let mistakes = [
        ("gridPos", "gridPosition"),
        ("showHeader", "showHeading"),
        ("never", "nowhere"),
    ];
    let misspell = |json: String, (right, wrong): &(&str, &str)| json.replacen(right, wrong, 1);
    let errors = schema_errors(&mistakes.iter().fold(json, misspell));
    for (_, wrong) in mistakes {
        assert!(errors.contains(wrong), "{wrong} passed: {errors}");
    }
}
