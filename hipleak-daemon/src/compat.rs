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
    pub use self::driver::DriverMemory;
    pub use crate::collect::gpu::fault;
    pub use crate::collect::procfs::*;

    pub mod driver {
        pub use crate::collect::gpu::fdinfo::{Client, parse_client};
        use crate::collect::gpu::{amdgpu, headroom, total};
        use crate::collect::procfs::{Host, ProcessDir};

        /// A process's memory in the driver, over all GPUs, in bytes.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct DriverMemory {
            /// Video memory.
            pub vram: u64,
            /// Host memory that the driver holds for the GPUs.
            pub gtt: u64,
            /// How far `vram` can grow until one GPU is full, if it grows on each as it is spread now.
            pub vram_headroom: Option<u64>,
            /// The same for `gtt`. On an APU this is never more than the host's available RAM.
            pub gtt_headroom: Option<u64>,
            /// Whether it holds memory on an APU, where host and GPU share one pool.
            pub apu: bool,
        }

        impl Host {
            /// What amdgpu holds for a process; none if it has no such GPU open.
            pub fn driver_memory(&self, process: &ProcessDir) -> Option<DriverMemory> {
                let memory = amdgpu::memory(self, process, process.pid())?;
                Some(DriverMemory {
                    vram: total(&memory.vram)?,
                    gtt: total(&memory.gtt)?,
                    vram_headroom: headroom(&memory.vram).map(|(_, bytes)| bytes),
                    gtt_headroom: headroom(&memory.gtt).map(|(_, bytes)| bytes),
                    apu: memory.apu,
                })
            }
        }
    }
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
