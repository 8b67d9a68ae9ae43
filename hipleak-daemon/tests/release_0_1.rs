//! Every public Rust path of release 0.1 still compiles, and the old paths lead to working items.
#![allow(
    deprecated,
    unused_imports,
    reason = "this is a program of that release"
)]

/// Imports items of one module, and names their methods.
macro_rules! offered {
    ($module:ident: $($item:ident $(::$rest:ident)* $(as $alias:tt)?),*; $($method:expr),*) => {
        const _: () = {
            $(use hipleak_daemon::$module::$item $(::$rest)* $(as $alias)?;)*
            $(let _ = $method;)*
        };
    };
}

offered! {
    blame: ProcessKey, Stack, Unwinder;
    Unwinder::new, Unwinder::name, Unwinder::trim
}
offered! {
    catalog: EntryPoint, Plan, Resource, Runtime, numbered;
    EntryPoint::resource, EntryPoint::family, EntryPoint::needs_return, |runtime| Plan::new(runtime,
    |_| true), Resource::ALL, Resource::name, Resource::runtime, Resource::has_bytes,
    Resource::partner, Resource::family, Resource::needs_table, Runtime::ALL, Runtime::name,
    Runtime::title, Runtime::library_stem, Runtime::of_library, Runtime::entry_points
}
offered! {
    cli: command, main, backtest::Args, backtest::run, report::Args as _, report::run as _,
    status::Args as _, status::run as _;
}
offered! {
    discovery: Content, Coverage, Discovery, Facts, Mapped, Notices, Options, Probed, User,
    inventory::Found, inventory::take, notices::Notice, notices::Notices as _, notices::parse;
    Discovery::start, Discovery::coverage, Discovery::is_ready, Discovery::has_died,
    Discovery::survey, Notices::open, Probed::content, Probed::pause, Probed::resume, User::of,
    User::maps
}
offered! {
    evidence: Evidence;
    Evidence::resume, Evidence::record, Evidence::close
}
offered! {
    export: time, workload_name, metrics::CONTENT_TYPE, metrics::render, page::render as _,
    report::Format, report::render as _, report::summary, status::render as _;
}
offered! {
    host: Budget, CgroupHeadroom, DriverMemory, FaultEvent, Host, KernelLog, Mapping, PoolScan,
    ProcessDir, ScanError, Stat, mount_id, cgroup::Membership, cgroup::most_telling_path,
    cgroup::parse_memberships, cgroup_mount::MountEntry, cgroup_mount::parse_mount, driver::Client,
    driver::DriverMemory as _, driver::parse_client, fault::Message, fault::Record,
    fault::parse_record, libraries::Directive, libraries::in_folders,
    libraries::parse_loader_config, maps::Mapping as _, maps::Region,
    maps::parse_executable_mapping, maps::parse_region, process::ProcessDir as _, process::Stat as
    _, process::parse_stat, signal_pool::Budget as _, signal_pool::PoolScan as _,
    signal_pool::ScanError as _, signal_pool::count_live, usage::FreeMemory,
    usage::parse_descriptor_limit, usage::parse_free_memory, usage::parse_memory, workload::Clues,
    workload::parse_clues, workload::parse_job_id;
    Host::driver_memory, Host::cgroup_headroom, Host::boot_id, Host::started_at,
    Host::pid_namespace, Host::lockdown, Host::missing_capabilities, Host::system_libraries,
    Host::max_map_count, Host::available_memory, Host::workload, Host::new, Host::pids,
    Host::process, Host::descends_from, KernelLog::open, KernelLog::poll, ProcessDir::cgroup_path,
    ProcessDir::executable_mappings, ProcessDir::open_mapped, ProcessDir::pid, ProcessDir::stat,
    ProcessDir::scan_signal_pool, ProcessDir::memory, ProcessDir::descriptors,
    ProcessDir::descriptor_limit, ProcessDir::mapping_count, Membership::has
}
offered! {
    ledger: Ledger, Summary, Ticket, Truth;
    Ledger::<()>::new, Ledger::<()>::acquired, Ledger::<()>::released, Ledger::<()>::next_survivor,
    Ledger::<()>::unwound, Ledger::<()>::review, |ledger: &mut Ledger<()>| ledger.retain(|_| true),
    Ledger::<()>::dropped_stacks, Summary::share_out_of
}
offered! {
    library: Inspection, LibraryError, Placement, identify;
    Inspection::read, Inspection::exports, Inspection::placements
}
offered! {
    monitor: Filter, Memories, Monitor, Options, Round, Selection, conclude, unix_seconds;
    Monitor::start, Monitor::recall, Monitor::recalls, Monitor::memories, Monitor::follow,
    Monitor::sample
}
offered! {
    probe: Attacher, Costs, Event, Events, Links, Options, Probes, Record, Site, Tables,
    requirements::Requirement, requirements::check;
    Attacher::uses_multi_links, Attacher::is_entry_only, Attacher::open_links, Attacher::attach,
    |events: &mut Events| events.drain(drop), Probes::load, Record::cost, Record::cost_of,
    Tables::records, Tables::tally, Tables::take_oom_victims, Tables::sweep_handles
}
offered! {
    snapshot: Accuracy, Advisory, AgeBucket, Casualty, Daemon, Diagnosis, Ending, Fault, Footprint,
    Forecast, Frame, Gauge, Latest, Layer, Library, LibraryStatus, Limit, Loss, Point, Process,
    ResourceUse, RuntimeInfo, Site, Snapshot, State, Workload;
    Accuracy::name, Fault::ALL, Fault::name, Limit::name, Loss::ALL, Loss::name, State::name
}
offered! {
    store: DEFAULT_DIR, Store, Stored, Unusable, group_id, how_to_get_access, stored_pids,
    stored_reports, socket::Error, socket::fetch, socket::serve;
    Store::open, Store::failures, Store::keep_report, Store::forget_report, Store::reports,
    Store::save_state::<u8>, Store::load_state::<u8>
}
offered! {
    text: bytes, count, duration, printable, rate;
}
offered! {
    verdict: Detector, Growth, Sample, Sensitivity, Trend, Unit, Verdict, is_usable,
    time_to_exhaustion, gate::Recording, gate::SHORTEST_RUN;
    Detector::new, Detector::observe, Detector::state, Detector::verdict, Detector::growth,
    Detector::shift, Detector::history, Trend::observe, Trend::growth, Trend::growth_per_second,
    Trend::history, Trend::shift, Unit::name, Unit::amount, Unit::rate, Recording::push,
    Recording::judge
}
offered! {
    wake: Bell, wait;
    Bell::new, Bell::ring, |bell: &Bell, deadline| bell.wait([], deadline)
}
offered! {
    web: Server, parse_listen_address;
    Server::bind, Server::url, Server::serve
}

#[test]
fn a_flood_is_called_and_reported_through_the_old_paths() {
    use hipleak_daemon::export::report::{Format, render};
    use hipleak_daemon::snapshot::{Process, State};
    use hipleak_daemon::verdict::{Detector, Sample, Sensitivity, Unit};

    let mut detector = Detector::new(Unit::Objects);
    for at in (0..300).map(f64::from) {
        let sample = Sample {
            at,
            value: 4300.0 * at,
            cpu_seconds: None,
        };
        detector.observe(sample, Sensitivity::Normal);
    }
    assert_eq!(detector.state(), State::Leaking);
    let process = Process {
        state: detector.state(),
        ..Process::default()
    };
    assert!(render(&process, Format::Json).contains(r#""state": "leaking""#));
}
