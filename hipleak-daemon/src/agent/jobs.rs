//! Carries out the tracker's commands that can block. Each answer joins a later sample.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::time::{Duration, Instant};

use super::work_queue::{Settings, WorkQueue};
use crate::collect::bpf::{ReceiveCounter, Tables};
use crate::collect::procfs::{Host, ProcessDir};
use crate::collect::signals;
use crate::collect::usage::UsageReader;
use crate::model::Collector;
use crate::model::observation::{Observation, ProcessId, ProcessSample};

const TIMEOUT: Duration = Duration::from_secs(5);
/// How long a snapshot waits for the names of new processes, which are their series' labels.
const WAIT_FOR_NAMES: Duration = Duration::from_millis(200);

pub struct Jobs {
    usage_reader: UsageReader,
    received: Arc<Mutex<ReceiveCounter>>,
    /// The processes for which that counts.
    receivers: BTreeSet<u32>,
    host: Host,
    workload: WorkQueue,
    usage: WorkQueue,
    scans: WorkQueue,
    sender: mpsc::Sender<Observation>,
    answers: mpsc::Receiver<Observation>,
}

impl Jobs {
    pub fn new(host: Host, received: ReceiveCounter) -> Self {
        let queue = |name, timeout| {
            WorkQueue::new(Settings {
                name,
                threads: 1,
                backlog: 1,
                timeout,
            })
        };
        let (sender, answers) = mpsc::channel();
        Self {
            usage_reader: UsageReader::new(host.clone()),
            received: Arc::new(Mutex::new(received)),
            receivers: BTreeSet::new(),
            host,
            workload: queue("workload", TIMEOUT),
            usage: queue("usage", TIMEOUT),
            scans: queue("signal_scan", signals::BUDGET.time * (signals::REPEATS + 2)),
            sender,
            answers,
        }
    }

    pub fn read_workload(&self, id: ProcessId) {
        self.submit(&self.workload, id, move |host, process| {
            Some(Observation::Workload(id, host.workload(process)))
        });
    }

    /// Takes note of the live processes.
    pub fn follow(&mut self, live: &[ProcessSample]) {
        self.usage_reader.follow(live);
        self.receivers
            .retain(|&pid| live.iter().any(|it| it.id.pid == pid));
        // A job may hold it while it loads the program. The next sample then does this.
        if let Ok(mut received) = self.received.try_lock() {
            received.retain(|pid| self.receivers.contains(&pid));
        }
    }

    pub fn read_usage(&mut self, id: ProcessId, counts_received: bool) {
        if counts_received {
            self.receivers.insert(id.pid);
        } else {
            self.receivers.remove(&id.pid);
        }
        let (reader, received) = (self.usage_reader.clone(), Arc::clone(&self.received));
        self.submit(&self.usage, id, move |_, process| {
            let mut usage = reader.read(id, process, super::unix_seconds())?;
            if counts_received {
                usage.received_bytes = received
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner)
                    .count(id.pid);
            }
            Some(Observation::Usage(id, usage))
        });
    }

    pub fn scan_signals(&self, id: ProcessId, tables: Arc<Tables>) {
        self.submit(&self.scans, id, move |host, _| {
            let outcome = signals::scan(host, &tables, id.pid);
            Some(Observation::Scan(
                id,
                outcome.map_err(|error| error.to_string()),
            ))
        });
    }

    /// The answers that have come.
    pub fn answers(&self) -> Vec<Observation> {
        if self.workload.health().1.success {
            self.workload
                .wait_until_idle(Instant::now() + WAIT_FOR_NAMES);
        }
        self.answers.try_iter().collect()
    }

    pub fn health(&self) -> [(String, Collector); 3] {
        [&self.workload, &self.usage, &self.scans].map(WorkQueue::health)
    }

    /// A process that has ended needs no answer, so that is no failure.
    fn submit(
        &self,
        queue: &WorkQueue,
        id: ProcessId,
        read: impl FnOnce(&Host, &ProcessDir) -> Option<Observation> + Send + 'static,
    ) {
        let (host, sender) = (self.host.clone(), self.sender.clone());
        queue.submit(id.pid.into(), move || {
            let process = host.process(id.pid).ok();
            let process = process.filter(|process| process.stat().start_ticks == id.start_ticks);
            let answer = process.and_then(|process| read(&host, &process));
            answer.is_none_or(|answer| sender.send(answer).is_ok())
        });
    }
}
