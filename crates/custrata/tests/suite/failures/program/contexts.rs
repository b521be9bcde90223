//! Devices, contexts, streams and events.

use std::sync::mpsc;

use custrata::pool::DevicePool;
use custrata::{
    CachePreference, Context, ContextFlags, EventFlags, GreenContext, Limit, Result,
    SharedBankSize, StreamFlags,
};

use super::Fixture;

pub fn devices(fixture: &Fixture) -> Result<()> {
    assert_eq!(ok!(fixture.device().info()).ordinal, 0);
    assert!(ok!(fixture.device().primary_state()).active);
    let Some(other) = fixture.second_device()? else { return Ok(()) };
    ok!(other.set_primary_flags(ContextFlags::SCHEDULE_YIELD));
    assert_eq!(ok!(other.primary_state()).flags, ContextFlags::SCHEDULE_YIELD);
    drop(ok!(other.primary_context()));
    // SAFETY: nothing in the process uses that device.
    ok!(unsafe { other.reset_primary_context() });
    assert!(!ok!(other.primary_state()).active);
    Ok(())
}

pub fn contexts(fixture: &Fixture) -> Result<()> {
    let own = fixture.keep(ok!(fixture.device().new_context(ContextFlags::SCHEDULE_SPIN)));
    assert_eq!(ok!(own.flags()), ContextFlags::SCHEDULE_SPIN);
    ok!(own.set_limit(Limit::StackSize, 2048));
    assert_eq!(ok!(own.limit(Limit::StackSize)), 2048);
    ok!(own.set_cache_preference(CachePreference::L1));
    assert_eq!(ok!(own.cache_preference()), CachePreference::L1);
    ok!(own.set_shared_bank_size(SharedBankSize::FourBytes));
    assert_eq!(ok!(own.shared_bank_size()), SharedBankSize::FourBytes);
    assert!(ok!(own.api_version()).major() >= 3 && ok!(own.stream_priorities()).contains(&0));
    assert!(ok!(own.memory_info()).free_bytes > 0);
    ok!(own.check_fault());

    // SAFETY: the context is primary, and so is retained.
    let borrowed = ok!(unsafe { Context::borrow_raw(fixture.driver(), fixture.context.as_raw()) });
    let _current = ok!(borrowed.make_current());
    assert_eq!(ok!(Context::current(fixture.driver())).as_ref(), Some(&fixture.context));
    Ok(())
}

pub fn streams(fixture: &Fixture) -> Result<()> {
    let (context, first) = (&fixture.context, ok!(fixture.stream()));
    let second = ok!(context.new_stream_with(StreamFlags::BLOCKING, -1));
    assert_eq!((ok!(second.priority()), ok!(second.flags())), (-1, StreamFlags::BLOCKING));
    // SAFETY: `second` is dropped after the handle.
    let borrowed = ok!(unsafe { context.borrow_stream(ok!(second.share_raw())) });
    let start = ok!(context.new_event(EventFlags::empty()));
    let end = ok!(context.new_event(EventFlags::BLOCKING_SYNC));

    let (mut values, (ran, runs)) = (ok!(first.alloc::<u32>(4)), mpsc::channel());
    ok!(first.record(&start));
    ok!(first.fill(&mut values, 1));
    ok!(borrowed.fill(&mut values.slice_mut(2..)?, 2));
    ok!(first.host_function({
        let ran = ran.clone();
        move || _ = ran.send(())
    }));
    ok!(first.record(&end));
    ok!(second.wait_for_event(&end));
    ok!(second.wait_for(&ok!(first.checkpoint())));
    ok!(end.synchronize());
    assert!(ok!(end.is_done()) && runs.try_iter().count() == 1);
    assert!(ok!(end.elapsed_since(&start)).as_secs() < 60);
    assert_eq!(ok!(context.default_stream().download(&values)), [1, 1, 2, 2]);
    ok!(first.synchronize());
    assert!(ok!(first.is_idle()));
    Ok(())
}

pub fn green_contexts(fixture: &Fixture) -> Result<()> {
    let split = ok!(fixture.device().split_sms(16));
    let stream = ok!(ok!(GreenContext::new(&split.groups()[..1])).new_stream());
    let mut values = ok!(stream.alloc::<u32>(4));
    ok!(stream.fill(&mut values, 3));
    assert_eq!(ok!(ok!(stream.fork()).download(&values)), [3; 4]);
    Ok(())
}

pub fn peers(fixture: &Fixture) -> Result<()> {
    let Some(other) = fixture.second_device()? else { return Ok(()) };
    if !ok!(fixture.device().can_access_both_ways(&other)) {
        return Ok(());
    }
    ok!(fixture.device().link_to(&other));
    let peer = fixture.keep(ok!(other.primary_context()));
    let (here, there) = (ok!(fixture.stream()), ok!(peer.new_stream()));
    let (mut near, mut far) = (ok!(here.alloc(2)), ok!(there.upload(&[1_u32, 2])));
    ok!(here.copy_peer(&far, &mut near));
    let access = ok!(fixture.context.enable_peer_access_both_ways(&peer));
    ok!(here.fill(&mut far, 7));
    drop(access);
    assert_eq!([ok!(here.download(&near)), ok!(there.download(&far))], [[1, 2], [7, 7]]);

    let pool = ok!(DevicePool::new(&fixture.context));
    let pooled = ok!(ok!(pool.attach(&here)).upload(&[5_u32, 6]));
    ok!(pool.allow_peer(&peer));
    ok!(there.copy(&pooled, &mut far));
    assert_eq!(ok!(there.download(&far)), [5, 6]);
    Ok(())
}
