//! Puts probes on a file, for every process that maps it or for one.

use std::ffi::CString;
use std::fs::File;
use std::num::NonZeroU32;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::programs::UProbe;
use aya::programs::uprobe::{UProbeAttachPoint, UProbeScope};
use hipleak_common::{Action, Cookie};

use super::multi::{self, Part};
use super::{Costs, refused};
use crate::catalog::{EntryPoint, Resource};
use crate::collect::elf::Placement;

const PAGE: u64 = 4096;

static OPEN_LINKS: AtomicU64 = AtomicU64::new(0);

/// An entry point in one file.
#[derive(Clone, Debug)]
pub struct Site {
    /// The entry point's number in the catalog.
    pub rule: u32,
    /// The entry point.
    pub entry: &'static EntryPoint,
    /// Where its probe goes.
    pub placement: Placement,
}

/// Whose calls a link counts. Only they meet its probes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Scope {
    /// Every process that maps the file, now or later.
    All,
    /// One process, without its children, while its main thread lives.
    Process(u32),
    /// The same while this other thread of it lives.
    Thread(u32),
}

impl Scope {
    pub(crate) fn own() -> Self {
        Self::Process(std::process::id())
    }
}

/// Puts probes on files.
pub struct Attacher {
    /// Locked for a whole attachment: the probes rely on later ones having higher numbers.
    state: Mutex<(Ebpf, u32)>,
    multi: Option<multi::Programs>,
    /// What the self-test found.
    pub costs: Costs,
}

/// Probes in place. Dropping them takes the kernel tens of milliseconds for each link.
#[derive(Default)]
pub struct Links(Vec<Box<dyn Send>>);

impl Attacher {
    pub(super) fn new(mut ebpf: Ebpf, multi: Option<multi::Programs>) -> Result<Self> {
        if multi.is_none() {
            for on_return in [false, true] {
                program(&mut ebpf, on_return)?;
            }
        }
        Ok(Self {
            state: Mutex::new((ebpf, 0)),
            multi,
            costs: Costs::default(),
        })
    }

    /// Lends out the programs and maps that nothing else has taken.
    pub(super) fn with_object<T>(&self, work: impl FnOnce(&mut Ebpf) -> T) -> T {
        work(&mut self.state.lock().unwrap_or_else(PoisonError::into_inner).0)
    }

    /// Whether links are `uprobe_multi` ones.
    pub fn uses_multi_links(&self) -> bool {
        self.multi.is_some()
    }

    /// Whether calls are counted without return probes.
    pub fn is_entry_only(&self) -> bool {
        self.costs.on_return.is_none()
    }

    /// How many links are open.
    pub fn open_links() -> u64 {
        OPEN_LINKS.load(Relaxed)
    }

    /// Probes `sites` in `file`. A file may be probed twice; each call still counts once.
    pub fn attach(&self, file: &File, sites: &[Site]) -> Result<Links> {
        self.attach_in(Scope::All, file, sites)
    }

    pub(crate) fn attach_in(&self, scope: Scope, file: &File, sites: &[Site]) -> Result<Links> {
        let multi = self.multi.as_ref();
        let (multi, id) = match scope {
            Scope::All => (multi, None),
            Scope::Process(id) => (multi.filter(|multi| multi.can_filter), Some(id)),
            Scope::Thread(id) => (None, Some(id)),
        };
        self.link(multi, file, sites, !self.is_entry_only(), id)
    }

    pub(super) fn attach_for(
        &self,
        file: &File,
        sites: &[Site],
        returns: bool,
        pid: Option<u32>,
    ) -> Result<Links> {
        self.link(self.multi.as_ref(), file, sites, returns, pid)
    }

    fn link(
        &self,
        multi: Option<&multi::Programs>,
        file: &File,
        sites: &[Site],
        returns: bool,
        pid: Option<u32>,
    ) -> Result<Links> {
        // By descriptor, because a path may by now name another file, or none in this namespace.
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        // The kernel reads these pages while it holds up every fork on the host, and hipleak every
        // other attachment. A file system that hangs had better do so here.
        for site in sites {
            file.read_exact_at(&mut [0], site.placement.offset)?;
        }
        // Most enqueues ask for no event, and are then spared their return probe.
        let has_events = (sites.iter()).any(|site| site.entry.resource() == Resource::OpenClEvent);
        let parts = if returns && has_events && multi.is_some_and(multi::Programs::has_sessions) {
            &[Part::Session][..]
        } else {
            &[Part::Return, Part::Entry]
        };
        // Declared first so that, on failure, the lock is free before the slow detaching begins.
        let mut links = Links::default();
        let (ebpf, attachments) = &mut *self.state.lock().unwrap_or_else(PoisonError::into_inner);
        *attachments += 1;

        // Returns before entries, and releases before acquires: a half-attached file then
        // counts too few objects, never too many.
        let mut sites: Vec<_> = sites.iter().collect();
        sites.sort_by_key(|site| site.entry.rule.action != Action::Release);
        for &part in parts {
            let on_return = part == Part::Return;
            let points: Vec<_> = sites
                .iter()
                .map(|site| {
                    (
                        site.placement.offset,
                        self.cookie(site, *attachments, returns),
                    )
                })
                .filter(|(_, cookie)| cookie.probes_return || !on_return)
                .map(|(offset, cookie)| (offset, cookie.pack()))
                .collect();
            match multi {
                Some(_) if points.is_empty() => {}
                Some(multi) => {
                    links.push(multi.attach(&CString::new(path.as_str())?, &points, part, pid)?);
                }
                None => attach_perf(program(ebpf, on_return)?, &path, &points, pid, &mut links)?,
            }
        }
        Ok(links)
    }

    fn cookie(&self, site: &Site, attachment: u32, returns: bool) -> Cookie {
        let probes_return = returns && site.entry.needs_return();
        let cost = self.costs.of_call(site.placement.emulated, probes_return);
        let (own_pages_below, own_pages) = own_pages(&site.placement).unwrap_or_default();
        Cookie {
            rule: site.rule,
            attachment,
            cost: cost.div_ceil(Cookie::COST_UNIT_NS).min(Cookie::MAX_COST),
            probes_return,
            own_pages_below,
            own_pages,
        }
    }
}

fn own_pages(placement: &Placement) -> Option<(u32, u32)> {
    let code = placement.own_code.as_ref()?;
    let first = code.start / PAGE;
    let fit = |pages: u64| {
        u32::try_from(pages)
            .ok()
            .filter(|&pages| pages <= Cookie::MAX_OWN_PAGES)
    };
    fit((placement.offset / PAGE).checked_sub(first)?).zip(fit(code.end.div_ceil(PAGE) - first))
}

fn attach_perf(
    program: &mut UProbe,
    path: &str,
    points: &[(u64, u64)],
    pid: Option<u32>,
    links: &mut Links,
) -> Result<()> {
    let scope = pid
        .and_then(NonZeroU32::new)
        .map_or(UProbeScope::AllProcesses, UProbeScope::OneProcess);
    for &(offset, cookie) in points {
        let point = UProbeAttachPoint {
            location: offset.into(),
            cookie: Some(cookie),
        };
        let link = program.attach(point, path, scope)?;
        links.push(program.take_link(link)?);
    }
    Ok(())
}

/// The program for perf links, loaded at its first use.
fn program(ebpf: &mut Ebpf, on_return: bool) -> Result<&mut UProbe> {
    let name = if on_return { "leave" } else { "enter" };
    let program: &mut UProbe = ebpf.program_mut(name).context(name)?.try_into()?;
    if program.fd().is_err() {
        program.load().with_context(|| refused(name))?;
    }
    Ok(program)
}

impl Links {
    fn push(&mut self, link: impl Send + 'static) {
        self.0.push(Box::new(link));
        OPEN_LINKS.fetch_add(1, Relaxed);
    }
}

impl Drop for Links {
    /// In the reverse order of attaching, for the same reason.
    fn drop(&mut self) {
        while let Some(link) = self.0.pop() {
            drop(link);
            OPEN_LINKS.fetch_sub(1, Relaxed);
        }
    }
}
