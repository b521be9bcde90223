//! Cooperative launches, clusters and early starts.

use std::ptr;

use custrata_sys::{
    CUfunction_attribute, CUlaunchAttribute, CUlaunchAttributeID, CUlaunchConfig, CUresult,
    CUstream, Version,
};
use smallvec::SmallVec;

use super::config::{Scheduling, Shape};
use super::launch::CheckedLaunch;
use crate::core::observe::Work;
use crate::{ArgList, Error, ErrorKind, Function, LaunchConfig, Result, Stream};

/// The blocks of a cluster that every device with clusters can run.
const PORTABLE_CLUSTER: u64 = 8;
/// The first driver whose graphs can hold an early start.
const EARLY_START_IN_GRAPHS: Version = Version::new(12, 3);

type Attributes = SmallVec<[CUlaunchAttribute; 3]>;

fn volume(extents: [u32; 3]) -> u64 {
    extents.into_iter().fold(1, |product: u64, extent| product.saturating_mul(extent.into()))
}

impl Scheduling {
    fn attributes(self) -> Attributes {
        use CUlaunchAttributeID as Id;
        let blank = |id| CUlaunchAttribute { id, ..Default::default() };
        let mut attributes = Attributes::new();
        if self.cooperative {
            let mut attribute = blank(Id::CU_LAUNCH_ATTRIBUTE_COOPERATIVE);
            attribute.value.cooperative = 1;
            attributes.push(attribute);
        }
        if let Some([x, y, z]) = self.cluster {
            let mut attribute = blank(Id::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
            attribute.value.clusterDim.x = x;
            attribute.value.clusterDim.y = y;
            attribute.value.clusterDim.z = z;
            attributes.push(attribute);
        }
        if self.early_start {
            let mut attribute = blank(Id::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
            attribute.value.programmaticStreamSerializationAllowed = 1;
            attributes.push(attribute);
        }
        attributes
    }
}

impl CheckedLaunch {
    /// Valid while `attributes` stay where they are.
    fn to_raw(self, stream: CUstream, attributes: &mut Attributes) -> CUlaunchConfig {
        CUlaunchConfig {
            gridDimX: self.grid[0],
            gridDimY: self.grid[1],
            gridDimZ: self.grid[2],
            blockDimX: self.block[0],
            blockDimY: self.block[1],
            blockDimZ: self.block[2],
            sharedMemBytes: self.shared_bytes,
            hStream: stream,
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        }
    }
}

impl Function {
    /// How many blocks of `config`, whatever its grid, the whole device runs at once: the largest
    /// cooperative grid, and the right size for a kernel that loops over its work.
    ///
    /// # Errors
    /// Those of a launch with such blocks and clusters.
    pub fn resident_blocks(&self, config: impl Into<LaunchConfig>) -> Result<u32> {
        let config = config.into();
        let block = match config.shape {
            Shape::Exact { block, .. } => block,
            Shape::Elements(_) => self.best_block_size().into(),
        };
        let no_blocks =
            LaunchConfig { shape: Shape::Exact { grid: [0; 3].into(), block }, ..config };
        let checked = self.check_scheduling(&no_blocks)?;
        self.resident(checked, self.cluster(config.scheduling)?, self.device_sms())
    }

    fn device_sms(&self) -> u32 {
        self.context().device().0.limits.sm_count
    }

    /// The cluster that a launch runs in, if any.
    fn cluster(&self, scheduling: Scheduling) -> Result<Option<[u32; 3]>> {
        match (scheduling.cluster, self.0.attributes.cluster) {
            (Some(given), Some(fixed)) if given != fixed => Err(self.refusal(format_args!(
                "it is compiled for clusters of {fixed:?}, not {given:?}; leave the cluster out"
            ))),
            (None, None) if self.0.needs_cluster => {
                Err(self.refusal(format_args!("it runs only in clusters; give their size")))
            }
            (Some(given), _) if given.contains(&0) => {
                Err(self.refusal(format_args!("the cluster {given:?} must have a block")))
            }
            (given, fixed) => Ok(given.or(fixed)),
        }
    }

    fn resident(&self, checked: CheckedLaunch, cluster: Option<[u32; 3]>, sms: u32) -> Result<u32> {
        let threads = volume(checked.block) as u32;
        let unclustered = self.blocks_per_sm(threads, checked.shared_bytes as usize)? * sms;
        let Some(cluster) = cluster else { return Ok(unclustered) };
        if volume(cluster) > u64::from(unclustered) {
            return Ok(0);
        }
        if volume(cluster) > PORTABLE_CLUSTER {
            self.set(CUfunction_attribute::CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)?;
        }
        let mut attributes =
            Scheduling { cluster: Some(cluster), ..Scheduling::PLAIN }.attributes();
        let raw =
            CheckedLaunch { grid: cluster, ..checked }.to_raw(ptr::null_mut(), &mut attributes);
        let mut clusters = 0;
        // SAFETY: the function is alive, and the pointers are to live locals.
        let asked = self.context().call_relaxed(|driver| unsafe {
            driver.cuOccupancyMaxActiveClusters(&raw mut clusters, self.as_raw(), &raw const raw)
        });
        match asked {
            Err(error) if error.status() == Some(CUresult::CUDA_ERROR_INVALID_CLUSTER_SIZE) => {
                Ok(0)
            }
            _ => asked.map(|()| (clusters as u32 * volume(cluster) as u32).min(unclustered)),
        }
    }

    /// Checks a whole configuration. A launch over elements gets whole clusters.
    pub(super) fn check_scheduling(&self, config: &LaunchConfig) -> Result<CheckedLaunch> {
        let (scheduling, limits) = (config.scheduling, &self.context().device().0.limits);
        let mut checked = self.check_limits(config, limits)?;
        let lacking = [
            (scheduling.cooperative && !limits.has_cooperative_launch, "cooperative launches"),
            (scheduling.cluster.is_some() && !limits.has_clusters, "clusters"),
            // Early starts came with clusters, and have no attribute of their own.
            (scheduling.early_start && !limits.has_clusters, "early starts"),
        ];
        if let Some((_, what)) = lacking.into_iter().find(|&(lacks, _)| lacks) {
            let (name, device) = (self.name(), self.context().device());
            let message = format!("cannot launch `{name}`: {device:?} has no {what}; do without");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let Some(cluster) = self.cluster(scheduling)? else { return Ok(checked) };
        if let Shape::Elements(_) = config.shape {
            let whole = checked.grid[0].checked_next_multiple_of(cluster[0]);
            checked.grid[0] = whole.filter(|&x| x <= limits.grid[0]).unwrap_or(checked.grid[0]);
        }
        let grid = checked.grid;
        if (0..3).any(|axis| !grid[axis].is_multiple_of(cluster[axis])) {
            return Err(self.refusal(format_args!(
                "the grid {grid:?} must be whole clusters of {cluster:?}; round it up"
            )));
        }
        if volume(cluster) > PORTABLE_CLUSTER
            && self.resident(checked, Some(cluster), self.device_sms())? == 0
        {
            return Err(self.refusal(format_args!(
                "the device cannot run a cluster of {cluster:?} such blocks; up to \
                 {PORTABLE_CLUSTER} blocks always fit"
            )));
        }
        Ok(checked)
    }
}

impl LaunchConfig {
    /// Refuses what only a stream, or a capture of one, can launch.
    pub(crate) fn require_plain(&self) -> Result<()> {
        if self.scheduling.is_plain() {
            return Ok(());
        }
        let message = "an explicit node cannot be cooperative, start early or be given a cluster; \
                       capture the launch instead";
        Err(Error::new(ErrorKind::Unsupported, message))
    }
}

impl Stream {
    /// # Safety
    /// As for [`Stream::launch`].
    #[inline(never)]
    pub(super) unsafe fn launch_scheduled(
        &self,
        function: &Function,
        config: &LaunchConfig,
        list: &ArgList<'_>,
    ) -> Result<()> {
        let checked = function.check(config, list)?;
        if checked.grid.contains(&0) {
            return Ok(());
        }
        let mut scheduling = config.scheduling;
        if scheduling.cooperative {
            let sms = self.context().sm_count();
            let most = function.resident(checked, function.cluster(scheduling)?, sms)?;
            if volume(checked.grid) > u64::from(most) {
                return Err(function.refusal(format_args!(
                    "the cooperative grid {:?} exceeds the {most} blocks that {sms} SMs run at \
                     once; loop in the kernel",
                    checked.grid
                )));
            }
        }
        // An early start is a permission, so the launch means the same without it.
        if self.is_capturing() && self.context().driver().version() < EARLY_START_IN_GRAPHS {
            scheduling.early_start = false;
        }
        let mut attributes = scheduling.attributes();
        let CheckedLaunch { grid, block, shared_bytes } = checked;
        let launch = || Work::Launch { function, grid, block, shared_bytes };
        self.submit_as(launch, list.uses(), |driver, stream| {
            let raw = checked.to_raw(stream, &mut attributes);
            // SAFETY: as in a plain launch; the configuration points to live locals.
            list.with_pointers(driver, |arguments| unsafe {
                driver.cuLaunchKernelEx(&raw, function.as_raw(), arguments, ptr::null_mut())
            })
        })
    }
}
