//! Splitting a device's SMs, and green contexts.

use super::differences::{MIXED_SPLITS, SMALLEST_GROUPS, UNDEFINED_FLAG};
use super::*;

const SM: CUdevResourceType = CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM;

fn sms(resource: &CUdevResource) -> u32 {
    unsafe { resource.__bindgen_anon_1.sm.smCount }
}

fn all_sms(t: &Harness) -> CUdevResource {
    let mut all = CUdevResource::default();
    rules!(t; cuDeviceGetDevResource(0, &mut all, SM););
    all
}

ask_both_drivers! {
    fn a_split_rounds_up_and_cannot_be_split_again(t) {
        let (all, mut groups, mut rest) =
            (all_sms(t), [CUdevResource::default(); 8], Default::default());
        let (out, mut count, mut smallest) = (groups.as_mut_ptr(), 7, 0);
        rules! { t;
            cuDevSmResourceSplitByCount(null_mut(), &mut smallest, &all, null_mut(), 0, 8);
            cuDevSmResourceSplitByCount(out, &mut 1, &all, null_mut(), 0, 1000)
                => INVALID_RESOURCE_CONFIGURATION;
            cuDevSmResourceSplitByCount(out, &mut 1, &all, null_mut(), 64, 8) => UNDEFINED_FLAG;
            cuDevSmResourceSplitByCount(out, &mut count, &all, &mut rest, 0, 30);
            cuDevSmResourceSplitByCount(out.add(4), &mut 1, out, null_mut(), 0, 8)
                => INVALID_RESOURCE_CONFIGURATION;
            cuDevSmResourceSplitByCount(out.add(4), &mut 1, &all, null_mut(), 0, 8);
            cuDevResourceGenerateDesc(&mut null_mut(), out, 2);
            cuDevResourceGenerateDesc(&mut null_mut(), out.add(3), 2) => MIXED_SPLITS;
        }
        t.check("the SMs of a group", sms(&groups[0]), 32);
        t.check("the SMs left", sms(&rest), sms(&all) - 32 * count);
        if sms(&all) == 132 {
            t.check("the smallest groups", smallest, SMALLEST_GROUPS);
        }
    }

    fn a_green_context_shares_and_retains_the_primary_one(t) {
        let (mut part, mut description, mut green) = (Default::default(), null_mut(), null_mut());
        let (mut context, mut stream, mut owner, mut ids) =
            (null_mut(), null_mut(), null_mut(), [0; 2]);
        let (buffer, event) = (t.zeros(4), t.event(0));
        rules! { t;
            cuDevSmResourceSplitByCount(&mut part, &mut 1, &all_sms(t), null_mut(), 0, 16);
            cuDevResourceGenerateDesc(&mut description, &mut part, 1);
            cuGreenCtxCreate(&mut green, description, 0, 0) => INVALID_VALUE;
            cuGreenCtxCreate(&mut green, description, 0, 1);
            cuGreenCtxStreamCreate(&mut stream, green, 0, 0) => INVALID_VALUE;
            cuGreenCtxStreamCreate(&mut stream, green, 1, 0);
            cuCtxFromGreenCtx(&mut context, green);
            cuCtxGetDevResource(context, &mut part, SM);
            cuCtxGetId(t.primary, &mut ids[0]);
            cuCtxGetId(context, &mut ids[1]);
            cuStreamGetCtx(stream, &mut owner);
            cuDevicePrimaryCtxRelease(0);
            cuCtxPushCurrent(context);
            cuMemsetD32Async(buffer, 7, 1, stream);
            cuEventRecord(event, stream);
            cuCtxPopCurrent(null_mut());
        }
        t.check("its SMs", sms(&part), 16);
        t.check("it has an id of its own", ids[0] != ids[1], true);
        t.check("its stream names it", owner == context, true);
        t.check("its work, after the primary context's wait", t.word(buffer), 7);
        rules! { t;
            cuStreamDestroy(stream);
            cuGreenCtxDestroy(green);
            cuCtxSynchronize() => CONTEXT_IS_DESTROYED;
        }
    }
}
