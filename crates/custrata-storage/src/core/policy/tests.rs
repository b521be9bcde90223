//! Hit rates on lists of accesses, against LRU's.

use std::collections::HashSet;

use super::{Hint, Id, Needs, Policy, Priority, ScanPlan};

impl Policy {
    fn next_victim(&mut self, now: u64, min_distance: u64, period: u64) -> Option<Id> {
        self.peek(now, min_distance, period)
            .map(|victim| victim.id)
            .inspect(|&id| _ = self.take(id))
    }
}

/// A tier of equal objects.
struct Cache {
    policy: Policy,
    present: HashSet<Id>,
    capacity: usize,
    now: u64,
}

impl Cache {
    fn new(capacity: usize) -> Self {
        Self { policy: Policy::default(), present: HashSet::new(), capacity, now: 0 }
    }

    fn hits(&mut self, id: Id, priority: Priority, hint: Hint) -> bool {
        self.now += 1;
        if self.present.contains(&id) {
            self.policy.touch(id, hint, self.now, false);
            return true;
        }
        if self.present.len() == self.capacity {
            let victim = self.policy.next_victim(self.now, 0, 0).unwrap();
            self.policy.remove(victim);
            assert!(self.present.remove(&victim));
        }
        self.policy.admit(id, 1 << 20, priority, hint, self.now);
        !self.present.insert(id)
    }

    fn hit_rate(&mut self, accesses: &[Id]) -> f64 {
        let hits = accesses.iter().filter(|&&id| self.hits(id, Priority::Normal, Hint::UNKNOWN));
        hits.count() as f64 / accesses.len() as f64
    }
}

fn lru_hit_rate(capacity: usize, accesses: &[Id]) -> f64 {
    let (mut order, mut hits) = (Vec::new(), 0);
    for &id in accesses {
        match order.iter().position(|&other| other == id) {
            Some(place) => (_, hits) = (order.remove(place), hits + 1),
            None if order.len() == capacity => _ = order.remove(0),
            None => {}
        }
        order.push(id);
    }
    f64::from(hits) / accesses.len() as f64
}

/// Uniform in `0.0..1.0`.
fn random(mut state: u64) -> impl FnMut() -> f64 {
    move || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 11) as f64 / (1_u64 << 53) as f64
    }
}

fn zipf(seed: u64) -> Vec<Id> {
    let sum = |sum: &mut f64, rank| Some(*sum + 1.0 / f64::from(rank)).inspect(|&new| *sum = new);
    let sums: Vec<f64> = (1..=256).scan(0.0, sum).collect();
    let mut random = random(seed);
    let draws = (0..20_000).map(|_| random() * sums[255]);
    draws.map(|draw| sums.partition_point(|&sum| sum < draw) as Id).collect()
}

/// 48 of 256 objects take all accesses but the `stray` share, and change every 5,000.
fn shifting(seed: u64, stray: f64) -> Vec<Id> {
    let mut random = random(seed);
    let access = |step: u32| match random() < stray {
        true => (random() * 256.0) as Id,
        false => (step / 5000 * 48 + (random() * 48.0) as Id) % 256,
    };
    (0..30_000).map(access).collect()
}

fn assert_close_to_lru(accesses: &[Id]) {
    let (ours, lru) = (Cache::new(64).hit_rate(accesses), lru_hit_rate(64, accesses));
    assert!(ours >= lru - 0.02, "{ours} against {lru}");
}

#[test]
fn a_loop_larger_than_the_tier_mostly_hits() {
    let (mut cache, pass) = (Cache::new(64), Vec::from_iter(0..96));
    cache.hit_rate(&pass);
    for _ in 0..20 {
        let rate = cache.hit_rate(&pass);
        assert!(rate >= 0.6, "{rate}");
    }
    assert_eq!(lru_hit_rate(64, &pass.repeat(5)), 0.0);
}

#[test]
fn skewed_accesses_hit_more_than_under_lru() {
    for accesses in (0..3).map(zipf) {
        let (ours, lru) = (Cache::new(64).hit_rate(&accesses), lru_hit_rate(64, &accesses));
        assert!(ours > lru, "{ours} against {lru}");
    }
}

#[test]
fn a_shifting_working_set_hits_about_as_under_lru() {
    for (seed, stray) in [(0, 0.0), (1, 0.0), (2, 0.1), (3, 0.3)] {
        assert_close_to_lru(&shifting(seed, stray));
    }
}

#[test]
fn results_that_are_used_once_a_little_later_hit_about_as_under_lru() {
    for lag in [2, 8, 20] {
        assert_close_to_lru(&Vec::from_iter((0..5000).flat_map(|made| [made + lag, made])));
    }
}

#[test]
fn a_loop_is_learnt_after_other_work() {
    for before in [zipf(0), shifting(0, 0.0)] {
        let (mut cache, pass) = (Cache::new(64), Vec::from_iter(100..196));
        cache.hit_rate(&before);
        cache.hit_rate(&pass.repeat(5));
        let rate = cache.hit_rate(&pass);
        assert!(rate >= 0.55, "{rate}");
    }
}

#[test]
fn one_long_sweep_leaves_most_of_the_working_set_in_place() {
    let (mut cache, working) = (Cache::new(64), Vec::from_iter(0..48));
    cache.hit_rate(&working.repeat(3));
    cache.hit_rate(&Vec::from_iter(100..1000));
    // All but the cold share; LRU would have none of it left.
    assert!(cache.hit_rate(&working) >= 0.9);
}

#[test]
fn hints_give_a_loop_its_best_hit_rate() {
    let mut cache = Cache::new(64);
    let mut hits = |step: u64| cache.hits(step as Id % 96, Priority::Normal, Hint::at(step + 97));
    let hits = (0..96 * 11).filter(|&step| hits(step)).count();
    assert!(hits >= 63 * 10, "{hits}");
}

#[test]
fn victims_come_by_priority_and_then_by_next_use() {
    let mut cache = Cache::new(6);
    let objects = [
        (Priority::High, Hint::EVICT_FIRST),
        (Priority::Normal, Hint::at(10)),
        (Priority::Normal, Hint::at(900)),
        (Priority::Normal, Hint::EVICT_FIRST),
        (Priority::Low, Hint::at(10)),
    ];
    (0..).zip(objects).for_each(|(id, (priority, hint))| _ = cache.hits(id, priority, hint));
    let mut victims = |min_distance| {
        Vec::from_iter(std::iter::from_fn(|| cache.policy.next_victim(5, min_distance, 0)))
    };
    assert_eq!(victims(100), [3, 2, 0]);
    assert_eq!(victims(0), [4, 1]);
    cache.policy.restore(2);
    assert_eq!(cache.policy.next_victim(5, 0, 0), Some(2));
}

/// For one object in each step.
fn plan(objects: &[(Id, usize)], budget: usize) -> ScanPlan {
    ScanPlan::new(
        objects,
        &Vec::from_iter(1..=objects.len()),
        budget,
        Needs { stages: 3, spare: 0, ..Needs::default() },
    )
}

#[test]
fn a_plan_spreads_what_it_keeps_and_leaves_capacity_for_its_window() {
    let plan = plan(&Vec::from_iter((0..256).map(|id| (id, 1 << 27))), 68 << 27);
    assert_eq!([plan.ahead(0), plan.ahead(1)], [3 << 27; 2]);
    assert!(plan.uses.chunks(4).all(|four| four.iter().filter(|it| it.stays).count() == 1));
    assert!(plan.uses.iter().all(|it| it.again_in == 256 && it.stays == it.has_stayed));
}

#[test]
fn a_plan_fetches_as_far_ahead_as_asked_up_to_a_sixteenth_of_the_budget() {
    let objects = Vec::from_iter((0..512).map(|id| (id, 1 << 25)));
    let steps_ahead = |asked: usize| {
        let needs = Needs { stages: 2, ahead_bytes: asked << 25, ..Needs::default() };
        ScanPlan::new(&objects, &Vec::from_iter(1..=512), 192 << 25, needs).ahead(1) >> 25
    };
    assert_eq!([0, 8, 100].map(steps_ahead), [2, 8, 12]);
}

#[test]
fn a_plan_fetches_ahead_into_all_capacity_that_keeps_nothing() {
    let plan = plan(&Vec::from_iter((0..16).map(|id| (id, 100))), 400);
    assert_eq!((plan.uses.iter().filter(|it| it.stays).count(), plan.ahead(1)), (1, 200));
}

#[test]
fn a_plan_keeps_what_fits_and_first_what_comes_again_soonest() {
    let objects = [(0, 10), (1, 10), (0, 10), (2, 10), (3, 10), (4, 10), (5, 0)];
    let uses = |budget| plan(&objects, budget).uses.into_iter();
    assert!(uses(50).all(|it| it.stays));
    let stays = Vec::from_iter(uses(30).map(|it| it.stays));
    assert_eq!(stays, [true, false, true, false, false, false, true]);
    assert_eq!(Vec::from_iter(uses(30).map(|it| it.again_in)), [2, 7, 5, 7, 7, 7, 7]);
}

proptest::proptest! {
    #[test]
    fn what_a_plan_keeps_fits_at_every_step(
        steps in proptest::collection::vec(proptest::collection::vec(0..24_u32, 0..4), 1..40),
        budget in 0..3000_usize,
    ) {
        let bytes = |id: Id| (id * id) as usize;
        let objects = Vec::from_iter(steps.iter().flatten().map(|&id| (id, bytes(id))));
        let end = |sum: &mut usize, step: &Vec<Id>| Some(*sum + step.len()).inspect(|&it| *sum = it);
        let plan = ScanPlan::new(&objects, &Vec::from_iter(steps.iter().scan(0, end)), budget, Needs { stages: 2, spare: 0, ..Needs::default() });
        let (mut kept, mut uses) = (HashSet::<Id>::new(), plan.uses.iter().cycle());
        for step in steps.iter().chain(&steps) {
            let is_crowded = kept.iter().any(|id| *id != 0 && !step.contains(id));
            kept.extend(step);
            proptest::prop_assert!(!is_crowded || kept.iter().map(|&id| bytes(id)).sum::<usize>() <= budget);
            step.iter().zip(&mut uses).filter(|(_, it)| !it.stays).for_each(|(id, _)| _ = kept.remove(id));
        }
    }
}
