//! A thread for work that can block or take long, so that the monitor never waits for it.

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
                .try_for_each(|question| outbox.send(work(question)))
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
