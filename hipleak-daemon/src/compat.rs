//! The paths and names of release 0.1, for programs that were written against it.
#![allow(deprecated, missing_docs, reason = "each item points to its successor")]

#[deprecated = "use `collect::unwind`"]
pub mod blame {
    pub use crate::collect::unwind::{ProcessKey, Stack, Unwinder};
}

#[deprecated = "use `collect::discovery`"]
pub mod discovery {
    pub use self::notices::Notices;
    pub use crate::agent::attach::{Coverage, Discovery, Mapped, Probed, User};
    pub use crate::collect::discovery::*;

    use crate::catalog::Resource;
    use crate::collect::bpf::Scope;

    impl Probed {
        pub fn pause(&self, family: Resource) {
            self.unlink(|&(group, _)| group == Some(family));
        }

        pub fn resume(&self, family: Resource) -> anyhow::Result<()> {
            self.link(Some(family), Scope::All)
        }
    }

    pub mod notices {
        pub use super::mmap_events::{MmapEvent as Notice, MmapEvents as Notices, parse};
    }
}

#[deprecated = "run `hipleak serve`"]
pub mod evidence {
    pub use crate::agent::evidence::Evidence;
}

#[deprecated = "use `output`"]
pub mod export {
    pub use crate::output::*;
}

#[deprecated = "use `collect::procfs`"]
pub mod host {
    pub use crate::collect::procfs::*;
}

#[deprecated = "a report has the call sites"]
pub mod ledger {
    pub use crate::analysis::ledger::{Counters as Truth, Ledger, Summary, Ticket};
}

#[deprecated = "use `collect::elf`"]
pub mod library {
    pub use crate::collect::elf::*;
}

#[deprecated = "run `hipleak serve`"]
pub mod monitor {
    pub use crate::agent::{Agent as Monitor, Filter, Options, Selection, unix_seconds};
    pub use crate::analysis::tracker::{Checkpoint as Memories, Round};
    use crate::catalog::Runtime;
    use crate::model::Process;

    impl Monitor {
        pub fn recall(&mut self, memories: Memories) {
            self.tracker.restore(self.of_the_living(memories));
        }

        pub fn recalls(&self, pid: u32) -> bool {
            self.tracker.restored().contains(pid)
        }

        pub fn memories(&self) -> Memories {
            self.checkpoint()
        }
    }

    pub fn conclude(process: &mut Process, counted: impl Fn(Runtime) -> bool) {
        let mapped = process.runtimes.iter().map(|mapped| mapped.runtime);
        process.counted = mapped.filter(|&runtime| counted(runtime)).collect();
        crate::analysis::diagnosis::conclude(process);
    }
}

#[deprecated = "use `collect::bpf`"]
pub mod probe {
    pub use crate::collect::bpf::*;

    impl Events {
        pub fn drain(&mut self, mut visit: impl FnMut(Event)) {
            self.read(|event| match event {
                Event::Acquired(sample, call) => {
                    let call = call.map(|(rule, stacks)| (rule, stacks.native));
                    visit(Event::Acquired(sample, call));
                }
                Event::Released(object) => visit(Event::Released(object)),
            });
        }
    }
}

#[deprecated = "use `model`"]
pub mod snapshot {
    pub use crate::model::*;
    pub use crate::server::Latest;
}

pub(crate) mod in_store {
    #[deprecated = "use `server::socket`"]
    pub mod socket {
        pub use crate::server::socket::*;
    }
}

#[deprecated = "use `analysis::verdict`"]
pub mod verdict {
    pub use crate::analysis::verdict::*;
}

#[deprecated = "use `rustix::event`"]
pub mod wake {
    pub use crate::agent::wake::{Waker as Bell, wait};

    impl Bell {
        pub fn ring(&self) {
            self.wake();
        }
    }
}

#[deprecated = "use `server`"]
pub mod web {
    pub use crate::server::*;
}
