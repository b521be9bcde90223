//! The pageable pool.

use custrata_driver::{ErrorKind, Result};
use custrata_pool::{HostBuffer, HostPool, PinnedPool};
use custrata_testkit::{KIB, MIB, child_process, child_role, in_own_process};

const _: () = {
    const fn shareable<T: Send + Sync>() {}
    shareable::<(HostPool, HostBuffer<f32>, PinnedPool)>();
};

#[test]
fn buffers_start_zeroed_and_are_reused() -> Result<()> {
    let pool = HostPool::new();
    let mut first = pool.alloc::<u64>(1000)?;
    assert_eq!(*first, [0; 1000]);
    first.fill(7);
    let address = first.as_ptr();
    drop(first);
    assert_eq!(pool.alloc::<u64>(1000)?.as_ptr(), address);
    assert_eq!((pool.stats().driver_calls, pool.stats().live_blocks), (1, 0));
    assert!(pool.alloc::<u128>(0)?.as_ptr().is_aligned());
    assert_eq!(pool.alloc::<()>(3)?.len(), 3);
    Ok(())
}

#[test]
fn blocks_are_aligned_as_promised_or_asked() -> Result<()> {
    let (pool, mut held) = (HostPool::new(), Vec::new());
    for (asked, bytes, expected) in
        [(1, 1, 256), (1, 64 * KIB, 4096), (8192, 3, 8192), (2 * MIB, MIB + 1, 2 * MIB)]
    {
        held.push(pool.alloc::<u8>(1)?);
        let block = pool.aligned(asked)?.alloc::<u8>(bytes)?;
        assert!(block.as_ptr().addr().is_multiple_of(expected));
        held.push(block);
    }
    for refused in [0, 3, 1 << 62] {
        assert_eq!(pool.aligned(refused).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    Ok(())
}

#[test]
fn labels_count_their_live_blocks() -> Result<()> {
    let pool = HostPool::new();
    let (rows, keys) = (pool.labelled("rows"), pool.labelled("keys"));
    let _held = [keys.alloc::<u8>(KIB)?, rows.alloc(KIB)?, rows.alloc(KIB)?];
    drop(keys.alloc::<u8>(MIB)?);
    let usage: Vec<_> = pool.labels().into_iter().map(|u| (u.label, u.bytes, u.blocks)).collect();
    assert_eq!(usage, [("rows".into(), 2 * KIB, 2), ("keys".into(), KIB, 1)]);
    Ok(())
}

#[test]
fn scattered_free_memory_serves_one_large_block() -> Result<()> {
    let pool = HostPool::builder().limit(16 * MIB).build();
    drop(pool.alloc::<u8>(16 * MIB)?);
    let blocks = (0..16).map(|_| pool.alloc::<u8>(MIB)).collect::<Result<Vec<_>>>()?;
    let mut kept: Vec<_> = blocks.into_iter().step_by(2).collect();
    kept.iter_mut().for_each(|block| block.fill(1));
    pool.alloc::<u8>(8 * MIB)?.fill(2);
    assert!(kept.iter().all(|block| **block == [1; MIB]));
    assert_eq!(pool.stats().peak_reserved_bytes, 16 * MIB);
    Ok(())
}

#[test]
fn a_small_block_does_not_tie_up_a_small_limit() -> Result<()> {
    let pool = HostPool::builder().limit(128 * KIB).build();
    let _held = [pool.alloc::<u8>(1)?, pool.alloc(120 * KIB)?];
    Ok(())
}

#[test]
fn ever_larger_requests_do_not_pile_up() -> Result<()> {
    let pool = HostPool::new();
    (2..24).try_for_each(|mib| pool.alloc::<u8>(mib * MIB).map(drop))?;
    assert!(pool.stats().peak_reserved_bytes <= (64 + 23) * MIB);
    Ok(())
}

#[test]
fn trimming_returns_pages_to_the_system() {
    let resident = || {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
        line.split_whitespace().next().unwrap().parse::<usize>().unwrap() * KIB
    };
    in_own_process(|| {
        let (pool, before) = (HostPool::new(), resident());
        drop(pool.alloc::<u8>(64 * MIB).unwrap());
        let kept = pool.alloc::<u8>(2 * MIB).unwrap();
        assert!(resident() > before + 60 * MIB);
        assert_eq!(pool.trim(), 62 * MIB);
        assert!(resident() < before + 8 * MIB && kept.iter().step_by(KIB).all(|&byte| byte == 0));
    });
}

#[test]
fn the_leak_report_names_blocks_that_outlive_the_last_handle() -> Result<()> {
    if child_role().is_some() {
        let pool = HostPool::builder().report_leaks(true).build();
        drop(pool.labelled("returned").alloc::<u8>(KIB)?);
        return pool.labelled("rows").alloc::<u8>(KIB).map(std::mem::forget);
    }
    let report = child_process("leaker").output()?.stderr;
    let expected = "custrata: blocks outlive their host pool: \"rows\" 1 KiB in 1 block\n";
    assert_eq!(String::from_utf8_lossy(&report), expected);
    Ok(())
}
