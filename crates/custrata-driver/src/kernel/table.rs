//! Arguments that a kernel finds in device memory.

use super::args::{Seal, UnplacedTable};
use crate::transfer::write_words;
use crate::{Arg, ArgList, Error, ErrorKind, Indirect, Result, SliceMut, Stream, ViewMut};

/// Puts what it wraps in device memory, and gives the kernel one pointer to that.
///
/// `Table(&pages)`, for a slice or vector of buffers or guards, is a `const T* const*` with their
/// addresses in order, and `Table(&mut pages)` a `T* const*`. They are ordered and kept alive like
/// any argument. A table can hold any [`Arg`], even other tables; each value starts on a multiple
/// of 8 bytes.
///
/// The kernel may only read the table, and only during this launch. Making it does not wait for
/// the stream. A graph keeps its own table, and all that is in it; to change the set from one
/// replay to the next, see [`Stream::replay_with`].
///
/// Each stream keeps device memory for its tables, outside any pool: 64 KiB, or up to twice its
/// longest table. Once about 4 MiB of tables are queued, a launch does wait for the stream.
#[derive(Debug)]
pub struct Table<A>(pub A);

impl<'a, M, A: Arg<'a, M>> Arg<'a, Table<M>> for Table<A> {
    fn append(self, list: &mut ArgList<'a>, _: Seal) {
        let (pointer, sizes, tables) = (list.words.len(), list.sizes.len(), list.tables.len());
        list.push(self.0).sizes.truncate(sizes);
        let (words, mut inner) = (list.words[pointer..].to_vec(), list.tables.split_off(tables));
        inner.iter_mut().for_each(|table| table.pointer -= pointer);
        list.words.truncate(pointer);
        list.push(0_u64).tables.push(UnplacedTable { pointer, words, inner });
    }
}

fn words_in(tables: &[UnplacedTable]) -> usize {
    tables.iter().map(|table| table.words.len() + words_in(&table.inner)).sum()
}

impl UnplacedTable {
    /// Appends the table to `image`, the future contents of the memory at `base`, and returns the
    /// table's address.
    fn place(&self, base: u64, image: &mut Vec<u64>) -> u64 {
        let start = image.len();
        image.extend_from_slice(&self.words);
        for table in &self.inner {
            image[start + table.pointer] = table.place(base, image);
        }
        base + (start * size_of::<u64>()) as u64
    }
}

impl Stream {
    /// Uploads the list's tables, and gives `launch` the list with pointers to them.
    pub(crate) fn place_tables<R>(
        &self,
        list: &ArgList<'_>,
        mut launch: impl FnMut(&ArgList<'_>) -> Result<R>,
    ) -> Result<R> {
        match self.open_capture() {
            Some(capture) => capture.origin().place_tables_for_graph(list, launch),
            None => self.with_table_memory(words_in(&list.tables), |memory| {
                self.place_in(memory.as_slice_mut(), list, &mut launch)
            }),
        }
    }

    /// As [`Stream::place_tables`], in new memory that the launch's graph will keep.
    pub(crate) fn place_tables_for_graph<R>(
        &self,
        list: &ArgList<'_>,
        launch: impl FnOnce(&ArgList<'_>) -> Result<R>,
    ) -> Result<R> {
        if list.tables.is_empty() {
            return launch(list);
        }
        self.place_in(self.alloc(words_in(&list.tables))?.as_slice_mut(), list, launch)
    }

    fn place_in<R>(
        &self,
        mut memory: SliceMut<'_, u64>,
        list: &ArgList<'_>,
        launch: impl FnOnce(&ArgList<'_>) -> Result<R>,
    ) -> Result<R> {
        let (mut placed, mut image) = (ArgList::new(), Vec::with_capacity(words_in(&list.tables)));
        placed.push(list);
        for table in placed.tables.drain(..) {
            placed.words[table.pointer] = table.place(memory.address(), &mut image);
        }
        self.upload_table(image, memory.slice_mut(..)?)?;
        launch(placed.push(Indirect(&memory)))
    }

    /// Writes what a [`Table`] of the list would hold to the start of `table`.
    pub(crate) fn write_table(&self, list: &ArgList<'_>, table: SliceMut<'_, u64>) -> Result<()> {
        let whole =
            UnplacedTable { pointer: 0, words: list.words.to_vec(), inner: list.tables.clone() };
        let mut image = Vec::new();
        whole.place(table.address(), &mut image);
        self.upload_table(image, table)
    }

    fn upload_table(&self, image: Vec<u64>, table: SliceMut<'_, u64>) -> Result<()> {
        if image.len() > table.len() {
            let (needed, len) = (image.len(), table.len());
            let message =
                format!("a table of {len} words cannot hold {needed}; allocate a longer one");
            return Err(Error::new(ErrorKind::OutOfBounds, message));
        }
        if image.is_empty() {
            return Ok(());
        }
        self.with_upload_source(image, |image| {
            // SAFETY: the table has room for the image, and the use keeps it alive.
            self.submit(&[table.as_use()], |driver, stream| unsafe {
                write_words(driver, stream, image, table.unified_address())
            })
        })
    }
}
