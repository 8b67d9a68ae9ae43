//! What probes cost a busy process in each minute under a budget, by the kernel's account of its CPU
//! time beside a twin that does the same work on a copy without probes.

use std::time::{Duration, Instant};

use hipleak_testbed::Rocm;
use hipleak_testbed::trials::{Load, Usage};

use super::figures::table;
use super::tracers::Tracers;

const MINUTE: Duration = Duration::from_mins(1);
const STEP: Duration = Duration::from_millis(100);
/// Budgets, each with the signals of one step.
const CASES: [(f64, u64); 3] = [(0.01, 1_000), (0.02, 10_000), (0.05, 5_000)];

pub fn measure(tracers: &Tracers) {
    table(
        "The overhead budget",
        "Budget | Signals a second | Costliest minute, share of a core | All four minutes | A neighbour",
    );
    std::thread::scope(|scope| {
        let runs =
            CASES.map(|(budget, signals)| scope.spawn(move || row(tracers, budget, signals)));
        for run in runs {
            println!("{}", run.join().expect("a run has failed"));
        }
    });
}

fn row(tracers: &Tracers, budget: f64, signals: u64) -> String {
    let (probed, plain) = (Rocm::selected(), Rocm::selected());
    let daemon = tracers.hipleak().libraries([probed.hsa()]);
    let daemon = daemon.args([format!("--overhead-budget={budget}")]).start();
    let mut twins = [&probed, &plain].map(Load::start);
    let mut neighbour = Load::start(&probed);

    let (start, mut costs) = (Instant::now(), Vec::new());
    while start.elapsed() < 4 * MINUTE {
        let [with, without] = twins.each_ref().map(|it| Usage::of(&it.process).cpu);
        let at = start.elapsed();
        costs.push((at, with.as_secs_f64() - without.as_secs_f64()));
        for twin in &mut twins {
            twin.tell("churn", signals);
        }
        neighbour.tell("leak", 10);
        std::thread::sleep((at + STEP).saturating_sub(start.elapsed()));
    }
    let minute_from = |&(from, before): &(Duration, f64)| {
        costs[costs.partition_point(|(at, _)| *at <= from + MINUTE) - 1].1 - before
    };
    let costliest = costs.iter().map(minute_from).fold(0.0, f64::max) / MINUTE.as_secs_f64();
    let seconds = start.elapsed().as_secs_f64();
    let overall = (costs[costs.len() - 1].1 - costs[0].1) / seconds;
    let counted = daemon
        .scrape_fresh()
        .outstanding(neighbour.process.pid(), "hsa_signal");
    format!(
        "| {budget} | {:.0} | {costliest:.4} | {overall:.4} | {} of {} counted |",
        twins[0].made as f64 / seconds,
        counted.unwrap_or_default(),
        neighbour.made
    )
}
