//! Loads, stores, atomics and asynchronous copies.

use super::memory::{AccessRequest, Location, Span, little_endian};
use super::warp::Path;
use super::{Machine, Outcome, Scratch};
use crate::check::AccessKind;
use crate::ir::{Address, Lanes, Scalar, Semantics, Source, Space, Type, WARP, lanes_in};

/// One lane's `cp.async`. It lands only when the lane waits for it, so a missing wait shows.
pub(super) struct PendingCopy {
    lane: usize,
    group: u32,
    request: AccessRequest,
    address: u64,
    bytes: [u8; 16],
}

impl Span {
    /// A mask of all the lanes that touch the span.
    fn all_lanes(&self) -> u32 {
        self.lanes | (u32::MAX >> (32 - self.count)) << self.lanes.trailing_zeros()
    }
}

/// Fills `values` from the elements of `N` bytes that lie `stride` apart.
#[inline(always)]
fn unpack<const N: usize>(bytes: &[u8], stride: usize, values: &mut [u64]) {
    let read = |bytes: &[u8]| {
        let mut word = [0; 8];
        word[..N].copy_from_slice(&bytes[..N]);
        u64::from_le_bytes(word)
    };
    if stride == N {
        values
            .iter_mut()
            .zip(bytes.as_chunks::<N>().0)
            .for_each(|(value, bytes)| *value = read(bytes));
    } else {
        values
            .iter_mut()
            .enumerate()
            .for_each(|(index, value)| *value = read(&bytes[index * stride..]));
    }
}

#[inline(always)]
fn pack<const N: usize>(values: &[u64], stride: usize, bytes: &mut [u8]) {
    let write =
        |value: &u64, bytes: &mut [u8]| bytes[..N].copy_from_slice(&value.to_le_bytes()[..N]);
    if stride == N {
        values
            .iter()
            .zip(bytes.as_chunks_mut::<N>().0)
            .for_each(|(value, bytes)| write(value, bytes));
    } else {
        values
            .iter()
            .enumerate()
            .for_each(|(index, value)| write(value, &mut bytes[index * stride..]));
    }
}

impl<'a> Machine<'_, 'a> {
    /// Computes each lane's address, and describes the access that the lanes make.
    #[inline(always)]
    pub(super) fn request(
        &self,
        path: &Path<'a>,
        address: &Address,
        size: usize,
        kind: AccessKind,
        semantics: Semantics,
        addresses: &mut Lanes,
    ) -> AccessRequest {
        let kind = match (kind, semantics.scope) {
            (_, None) => kind,
            (AccessKind::Read, _) => AccessKind::StrongRead,
            _ => AccessKind::StrongWrite,
        };
        let bases = self.warp.read(&path.frame, address.base);
        addresses
            .iter_mut()
            .zip(bases)
            .for_each(|(to, base)| *to = base.wrapping_add(address.offset) & address.mask);
        let Address { space, origins, .. } = *address;
        AccessRequest { space, size, kind, scope: semantics.scope, origins, site: path.site() }
    }

    pub(super) fn load(
        &mut self,
        path: &Path<'a>,
        lanes: u32,
        to: &[u32],
        (ty, address, semantics): (Type, &Address, Semantics),
        scratch: &mut Scratch,
    ) -> Outcome {
        let (width, size) = (ty.width(), ty.bytes() * to.len());
        if let (Source::Constant(_), &[to], None) = (address.base, to, semantics.scope) {
            // A fast path for a load from a constant address, which is usually a parameter.
            let at = self.warp.read(&path.frame, address.base)[0].wrapping_add(address.offset)
                & address.mask;
            let request = AccessRequest {
                space: address.space,
                size,
                kind: AccessKind::Read,
                scope: None,
                origins: 0,
                site: path.site(),
            };
            let span = self.locate(path, &request, at, lanes.trailing_zeros() as usize)?;
            if !matches!(span.location, Location::Local(_)) {
                let (span, mut word) = (Span { lanes, count: 1, ..span }, [0; 8]);
                self.check(&request, &span, None, true);
                self.read_bytes(&span, &mut word[..size]);
                self.warp.fill(&path.frame, to, lanes, width.extend(u64::from_le_bytes(word)));
                return Ok(());
            }
        }
        let (mut left, Scratch { addresses, bytes: buffer, .. }) = (lanes, scratch);
        let request = self.request(path, address, size, AccessKind::Read, semantics, addresses);
        while left != 0 {
            let span = self.next_span(path, &request, addresses, left)?;
            let bytes = &mut buffer[..span.count * size];
            self.check(&request, &span, None, true);
            self.read_bytes(&span, bytes);
            let (first, count) = (
                span.lanes.trailing_zeros() as usize,
                span.count + span.lanes.count_ones() as usize - 1,
            );
            let stride = if span.count == 1 { 0 } else { size };
            for (index, &to) in to.iter().enumerate() {
                let (bytes, values) = (
                    &bytes[index * ty.bytes()..],
                    &mut self.warp.register(&path.frame, to)[first..first + count],
                );
                match ty.bits {
                    8 => unpack::<1>(bytes, stride, values),
                    16 => unpack::<2>(bytes, stride, values),
                    32 => unpack::<4>(bytes, stride, values),
                    _ => unpack::<8>(bytes, stride, values),
                }
                if width.sign != 0 {
                    values.iter_mut().for_each(|value| *value = width.extend(*value));
                }
            }
            self.synchronise_through(&span, size, semantics, [true, false]);
            left &= !span.all_lanes();
        }
        self.warp.polls += u32::from(semantics.scope.is_some());
        Ok(())
    }

    pub(super) fn store(
        &mut self,
        path: &Path<'a>,
        lanes: u32,
        from: &[Source],
        (ty, address, semantics): (Type, &Address, Semantics),
        scratch: &mut Scratch,
    ) -> Outcome {
        let size = ty.bytes() * from.len();
        let (mut left, Scratch { addresses, bytes: buffer, .. }) = (lanes, scratch);
        let request = self.request(path, address, size, AccessKind::Write, semantics, addresses);
        while left != 0 {
            let span = self.next_span(path, &request, addresses, left)?;
            let (first, bytes) =
                (span.lanes.trailing_zeros() as usize, &mut buffer[..span.count * size]);
            for (index, &from) in from.iter().enumerate() {
                let (values, bytes) = (
                    &self.warp.read(&path.frame, from)[first..first + span.count],
                    &mut bytes[index * ty.bytes()..],
                );
                match ty.bits {
                    8 => pack::<1>(values, size, bytes),
                    16 => pack::<2>(values, size, bytes),
                    32 => pack::<4>(values, size, bytes),
                    _ => pack::<8>(values, size, bytes),
                }
            }
            self.check(&request, &span, Some(bytes), false);
            self.write_bytes(&span, bytes);
            self.synchronise_through(&span, size, semantics, [false, true]);
            left &= !span.all_lanes();
            match span.location {
                Location::Shared(..) => self.warp.stored_shared |= span.all_lanes(),
                Location::Global(..) => {
                    (self.warp.stored_global, self.warp.polls) = ((lanes, request.site), 0)
                }
                Location::Local(_) | Location::Parameter(_) => {}
            }
        }
        Ok(())
    }

    /// Applies an atomic function in each lane in turn, and gives the values that they found.
    pub(super) fn update(
        &mut self,
        path: &Path<'a>,
        lanes: u32,
        (ty, address, semantics): (Type, &Address, Semantics),
        [b, c]: &[Lanes; 2],
        function: &Scalar,
        has_result: bool,
    ) -> Outcome<Lanes> {
        let size = ty.bytes();
        let mut addresses = [0; WARP];
        let request =
            self.request(path, address, size, AccessKind::Write, semantics, &mut addresses);
        let (mut left, mut found, mut has_changed) = (lanes, [0; WARP], false);
        let mut buffer = [0; 8 * WARP];
        while left != 0 {
            let span = self.next_span(path, &request, &addresses, left)?;
            let (bytes, is_shared) =
                (&mut buffer[..span.count * size], matches!(span.location, Location::Shared(..)));
            self.check(&request, &span, None, true);
            self.read_bytes(&span, bytes);
            for (lane, element) in lanes_in(span.all_lanes()).zip(bytes.chunks_exact_mut(size)) {
                found[lane] = little_endian(element);
                let new =
                    function([found[lane], b[lane], c[lane], is_shared.into()]) & ty.width().mask;
                has_changed |= new != found[lane];
                element.copy_from_slice(&new.to_le_bytes()[..size]);
            }
            self.write_bytes(&span, bytes);
            // By the memory model, `red` is not a read.
            self.synchronise_through(&span, size, semantics, [has_result, true]);
            left &= !span.all_lanes();
        }
        self.warp.polls = if has_changed { 0 } else { self.warp.polls + 1 };
        Ok(found)
    }

    /// Passes clocks to and from the addresses of a strong access.
    #[inline(always)]
    fn synchronise_through(
        &mut self,
        span: &Span,
        size: usize,
        semantics: Semantics,
        [reads, writes]: [bool; 2],
    ) {
        if semantics.scope.is_none() || !self.grid.has_partial_sync {
            return;
        }
        let releases = match span.location {
            Location::Global(..) => &mut self.grid.releases,
            Location::Shared(..) => &mut self.block.releases,
            Location::Local(_) | Location::Parameter(_) => return,
        };
        for (index, lane) in lanes_in(span.all_lanes()).enumerate() {
            let access = (lane, span.address + (index.min(span.count - 1) * size) as u64);
            if reads {
                self.warp.order.acquire_at(&self.block.order, releases, access, semantics);
            }
            if writes {
                self.warp.order.release_at(&mut self.block.order, releases, access, semantics);
            }
        }
    }

    /// Reads one element for one lane.
    pub(super) fn read_element(
        &mut self,
        path: &Path<'a>,
        request: &AccessRequest,
        (lane, address): (usize, u64),
        into: &mut [u8],
    ) -> Outcome {
        let span = Span { count: 1, ..self.locate(path, request, address, lane)? };
        self.check(request, &span, None, true);
        self.read_bytes(&span, into);
        Ok(())
    }

    pub(super) fn start_copies(
        &mut self,
        path: &Path<'a>,
        lanes: u32,
        [to, from]: &[Address; 2],
        size: usize,
        source_bytes: Source,
    ) -> Outcome {
        let [mut targets, mut sources] = [[0; WARP]; 2];
        let request =
            self.request(path, to, size, AccessKind::Write, Semantics::default(), &mut targets);
        let reading =
            self.request(path, from, size, AccessKind::Read, Semantics::default(), &mut sources);
        for lane in lanes_in(lanes) {
            let (len, mut bytes) =
                (self.warp.read(&path.frame, source_bytes)[lane] as u32 as usize, [0; 16]);
            let step = if len >= size { size } else { 1 };
            for (index, part) in bytes[..len.min(size)].chunks_mut(step).enumerate() {
                let address = sources[lane].wrapping_add(index as u64);
                self.read_element(
                    path,
                    &AccessRequest { size: step, ..reading },
                    (lane, address),
                    part,
                )?;
            }
            let span = Span { count: 1, ..self.locate(path, &request, targets[lane], lane)? };
            self.check_ahead(&request, &span);
            let group = self.warp.copy_groups[lane];
            self.warp.copies.push_back(PendingCopy {
                lane,
                group,
                request,
                address: targets[lane],
                bytes,
            });
        }
        Ok(())
    }

    pub(super) fn finish_copies(&mut self, path: &Path<'a>, lanes: u32, pending: u32) -> Outcome {
        for copy in std::mem::take(&mut self.warp.copies) {
            let PendingCopy { lane, group, ref request, address, ref bytes } = copy;
            if lanes >> lane & 1 == 0 || self.warp.copy_groups[lane].wrapping_sub(group) <= pending
            {
                self.warp.copies.push_back(copy);
                continue;
            }
            let (span, bytes) = (
                Span { count: 1, ..self.locate(path, request, address, lane)? },
                &bytes[..request.size],
            );
            self.check(request, &span, Some(bytes), false);
            self.write_bytes(&span, bytes);
        }
        Ok(())
    }

    /// Reads a number at a generic address, for `printf`.
    pub(super) fn read_generic(
        &mut self,
        path: &Path<'a>,
        lane: usize,
        address: u64,
        size: usize,
    ) -> Outcome<u64> {
        let request = AccessRequest {
            space: Space::Generic,
            size,
            kind: AccessKind::Read,
            scope: None,
            origins: 0,
            site: path.site(),
        };
        let mut word = [0; 8];
        self.read_element(path, &request, (lane, address), &mut word[..size])?;
        Ok(u64::from_le_bytes(word))
    }
}
