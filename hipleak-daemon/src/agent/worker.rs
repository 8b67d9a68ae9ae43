//! A thread for work that can block or take long, so that the monitor never waits for it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, Receiver, SyncSender};

use anyhow::{Context, Result};

/// Answers questions of type `Q` in order. The thread ends when this is dropped.
pub struct Worker<Q, A> {
    questions: SyncSender<Q>,
    answers: Receiver<A>,
}

impl<Q: Send + 'static, A: Send + 'static> Worker<Q, A> {
    /// Starts a thread for which at most `backlog` questions wait.
    pub fn start(
        name: &str,
        backlog: usize,
        mut work: impl FnMut(Q) -> A + Send + 'static,
    ) -> Result<Self> {
        let (questions, inbox) = mpsc::sync_channel(backlog);
        let (outbox, answers) = mpsc::channel();
        let serve = move || {
            inbox
                .into_iter()
                // A panic over one process must not end the answers for all the others.
                .filter_map(|question| catch_unwind(AssertUnwindSafe(|| work(question))).ok())
                .try_for_each(|answer| outbox.send(answer))
        };
        std::thread::Builder::new()
            .name(name.into())
            .spawn(serve)
            .context("cannot start a thread")?;
        Ok(Self { questions, answers })
    }

    /// Returns false if too many questions wait.
    pub fn ask(&self, question: Q) -> bool {
        self.questions.try_send(question).is_ok()
    }

    /// The answers that have come since the last call.
    pub fn answers(&self) -> impl Iterator<Item = A> {
        self.answers.try_iter()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_costs_one_answer() {
        let worker = Worker::start("test", 2, |divisor: u32| 6 / divisor).unwrap();
        assert!(worker.ask(0) && worker.ask(2));
        assert_eq!(worker.answers.recv(), Ok(3));
    }
}
