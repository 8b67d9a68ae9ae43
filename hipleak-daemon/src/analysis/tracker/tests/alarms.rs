//! When a warning and a page begin, and how long they last.

use super::*;
use crate::catalog::Resource::{HipDeviceMemory, HipGraphExec};
use crate::model::observation::Quantity::{Descriptors, Memory, Vram};

const HOUR: u32 = 3600;

/// A process that has leaked 700 of the 900 MiB that it had room for, and is paged.
fn paged_host() -> Host {
    let mut host = Host::new();
    host.start(7, "a.service")
        .limit(Limit::CgroupMemory, Some(1), 1000 * MIB);
    host.run(7, 700, |program, _| program.add(Memory, 5 * MIB));
    assert_eq!(host.process(7).critical, Some(Limit::CgroupMemory));
    host
}

/// Whether it is paged at each sample of the next `seconds`.
fn pages(host: &mut Host, seconds: u32, mut work: impl FnMut(&mut Program, u32)) -> Vec<bool> {
    let sample = |second| {
        work(host.program(7), second);
        host.step();
        host.process(7).critical.is_some()
    };
    (5..=seconds).step_by(5).map(sample).collect()
}

#[test]
fn a_page_outlasts_a_lull_and_a_restart_but_not_a_long_calm() {
    let mut host = paged_host();
    assert!(!pages(&mut host, 600, |_, _| ()).contains(&false));
    host.restart(10.0);
    assert!(!pages(&mut host, 600, |_, _| ()).contains(&false));
    assert_eq!(pages(&mut host, HOUR, |_, _| ()).last(), Some(&false));
}

#[test]
fn a_page_lasts_while_the_process_sits_at_its_limit() {
    let mut host = Host::new();
    host.start(7, "a.service")
        .limit(Limit::Descriptors, None, 1024);
    host.run(7, 300, |program, _| program.add(Descriptors, 16));
    let stuck = pages(&mut host, 2 * HOUR, |program, second| {
        program
            .amounts
            .insert(Descriptors, 1024 - u64::from(second % 15 == 0));
    });
    assert!(!stuck.contains(&false));
}

#[test]
fn a_page_ends_within_two_samples_of_a_cure_and_stays_away() {
    let raise: fn(&mut Program) = |program| program.limits[1].2 = 64 * GIB;
    let free: fn(&mut Program) = |program| *program.amounts.get_mut(&Memory).unwrap() = 150 * MIB;
    for cure in [raise, free] {
        let mut host = paged_host();
        cure(host.program(7));
        let after = pages(&mut host, 120, |program, _| program.add(Memory, 5 * MIB));
        assert!(!after[1..].contains(&true), "{after:?}");
    }
}

#[test]
fn a_heap_leak_of_days_warns_a_day_ahead_and_pages_hours_ahead() {
    let (mut host, life) = (Host::new(), 72 * HOUR);
    host.interval = 120.0;
    host.start(7, "a.service")
        .limit(Limit::CgroupMemory, Some(1), 100 * MIB + 8 * GIB);
    let (mut warned, mut paged) = (None, None);
    for left in (0..life).step_by(120).rev() {
        host.program(7).add(Memory, 8 * GIB * 120 / u64::from(life));
        host.step();
        let process = host.process(7);
        assert!(warned.is_none() || process.warning.is_some());
        warned = warned.or(process.warning.map(|_| left));
        paged = paged.or(process.critical.map(|_| left));
    }
    assert!(warned >= Some(24 * HOUR), "{warned:?}");
    assert!((HOUR / 2..=6 * HOUR).contains(&paged.unwrap()), "{paged:?}");
}

#[test]
fn time_left_is_a_range_around_the_truth() {
    let (mut host, mut random) = (Host::new(), fastrand::Rng::with_seed(1));
    host.start(7, "a.service")
        .limit(Limit::CgroupMemory, Some(1), 2100 * MIB);
    host.run(7, 1000, |program, _| {
        program.add(Memory, random.u64(0..=10) * MIB);
    });
    let next = &host.process(7).forecasts[0];
    let (earliest, latest) = (next.earliest_seconds.unwrap(), next.latest_seconds.unwrap());
    let truth = (next.headroom / MIB) as f64;
    assert!(earliest < next.seconds && next.seconds < latest, "{next:?}");
    assert!(
        (earliest..latest).contains(&truth) && latest < 2.0 * earliest,
        "{next:?}"
    );
}

#[test]
fn too_early_to_tell_is_not_no_limit_in_sight() {
    let mut host = Host::new();
    host.start(7, "a.service")
        .limit(Limit::CgroupMemory, Some(1), 64 * GIB);
    let mut outlook_after = |seconds, gain| {
        host.run(7, seconds, |program, _| program.add(Memory, gain));
        host.process(7).outlook.unwrap()
    };
    assert_eq!(outlook_after(300, 0), Outlook::TooEarly);
    assert_eq!(outlook_after(HOUR / 2, 0), Outlook::NoLimitInSight);
    assert_eq!(outlook_after(120, 10 * MIB), Outlook::TooEarly);
    assert_eq!(outlook_after(HOUR, 10 * MIB), Outlook::LimitInSight);
}

#[test]
fn a_load_to_95_percent_is_not_paged_wherever_it_comes_from() {
    let each = 76 * GIB / 60;
    let read: fn(&mut Program, u64) = Program::read;
    let download: fn(&mut Program, u64) = |program, bytes| program.received += bytes;
    for take_in in [read, download, Program::map] {
        let mut host = Host::new();
        host.start(7, "a.service")
            .limit(Limit::Vram, None, 80 * GIB)
            .read(0);
        let critical = host.run(7, 900, |program, second| {
            if second <= 300 {
                program.add(Vram, each);
                take_in(program, each);
            }
        });
        assert_eq!(critical, None);
    }
}

#[test]
fn evicted_pages_are_no_sign_of_a_load() {
    let mut host = Host::new();
    host.start(7, "a.service")
        .limit(Limit::CgroupMemory, Some(1), 700 * MIB)
        .map(200 * MIB);
    let critical = host.run(7, 600, |program, _| {
        program.add(Memory, 5 * MIB);
        for bytes in [
            &mut program.sample.input_bytes,
            &mut program.sample.mapped_bytes,
        ] {
            *bytes = bytes.map(|bytes| bytes - MIB);
        }
    });
    assert!(critical.is_some_and(|at| at <= 400.0), "{critical:?}");
}

#[test]
fn a_start_up_that_captures_graphs_is_not_paged_but_a_leak_of_graphs_is() {
    let capture = |seconds: u32, total: u64| {
        let mut host = Host::new();
        host.start(7, "a.service")
            .limit(Limit::Vram, None, 20 * GIB);
        host.run(7, seconds + 600, |program, second| {
            if second <= seconds {
                program.acquire(HipGraphExec, 2);
                program.add(Vram, total * 5 / u64::from(seconds));
            }
        })
    };
    assert_eq!(capture(240, 17 * GIB), None);
    assert!(capture(900, 20 * GIB).is_some_and(|at| at <= 600.0));
}

#[test]
fn a_burst_soon_after_a_start_up_is_not_paged() {
    let start_up = [280, 450];
    let burst = [
        472, 566, 952, 984, 1000, 1002, 1002, 1002, 1007, 1090, 1163, 1182,
    ];
    for rest in 16..30 {
        let levels = [&start_up[..], &vec![465; rest], &burst, &[1182; 30]].concat();
        let mut host = Host::new();
        host.start(7, "a.service")
            .limit(Limit::CgroupMemory, Some(1), 1490 * MIB);
        for (index, mib) in levels.into_iter().enumerate() {
            let program = host.program(7);
            program.amounts.insert(Memory, mib * MIB);
            program.sample.cpu_seconds = (8 * index as u64 + mib.max(465)) as f64 / 1000.0;
            host.step();
            assert_eq!(host.process(7).critical, None, "{rest}, {index}");
        }
    }
}

#[test]
fn a_cycle_that_has_ended_well_is_not_paged_again_unless_it_goes_further() {
    let mut host = Host::new();
    host.start(7, "a.service")
        .limit(Limit::CgroupMemory, Some(1), 1100 * MIB);
    let mut cycle = |seconds| {
        let pages = pages(&mut host, seconds, |program, second| {
            program
                .amounts
                .insert(Memory, u64::from(100 + 2 * second) * MIB);
        });
        pages[2..].contains(&true)
    };
    cycle(400);
    assert_eq!([400, 400, 400, 495].map(cycle), [false, false, false, true]);
}

#[test]
fn a_level_that_a_start_up_once_reached_does_not_delay_the_page_for_a_leak() {
    for (rest, life) in [(60, 1800), (HOUR, 240), (6 * HOUR, HOUR)] {
        let mut host = Host::new();
        host.start(7, "a.service")
            .limit(Limit::CgroupMemory, Some(1), 64 * GIB);
        host.run(7, 300 + rest, |program, second| {
            let gib = if second < 300 { second.min(63) } else { 32 };
            program.amounts.insert(Memory, u64::from(gib) * GIB);
        });
        let leak = pages(&mut host, life * 3 / 4, |program, _| {
            program.add(Memory, 32 * GIB * 5 / u64::from(life));
        });
        assert_eq!(leak.last(), Some(&true), "{rest}, {life}");
    }
}

#[test]
fn a_cycle_is_still_known_when_it_comes_again_hours_later() {
    let mut host = Host::new();
    host.start(7, "a.service")
        .limit(Limit::CgroupMemory, Some(1), 1100 * MIB);
    let mut cycle = || {
        let pages = pages(&mut host, 6 * HOUR, |program, second| {
            let gain = if second <= 400 { 2 * second } else { 0 };
            program.amounts.insert(Memory, u64::from(100 + gain) * MIB);
        });
        pages.contains(&true)
    };
    cycle();
    assert_eq!([cycle(), cycle()], [false; 2]);
}

#[test]
fn allocations_that_succeed_when_they_are_retried_are_not_paged() {
    let mut host = Host::new();
    host.start(7, "a.service")
        .limit(Limit::Vram, None, 80 * GIB);
    host.run(7, 100, |program, _| program.add(Vram, 2 * GIB));
    let critical = host.run(7, 600, |program, _| {
        program.count(HipDeviceMemory).failed += 1;
        program.acquire(HipDeviceMemory, 1);
        program.release_all(HipDeviceMemory);
    });
    assert_eq!(critical, None);
}
