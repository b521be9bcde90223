//! The cache: each conversation is a list of stored pages, and the storage decides where they are.

use custrata::storage::Stored;
use custrata::{Function, Result, Runtime, Table};

use crate::model::WORDS;

/// A clone shares the pages so far, as conversations with one system prompt do.
#[derive(Clone)]
pub struct Conversation {
    gpu: Runtime,
    attend: Function,
    pages: Vec<Stored<u32>>,
}

impl Conversation {
    pub fn new(gpu: &Runtime) -> Result<Self> {
        // SAFETY: it is PTX, which the driver checks.
        let module = unsafe { gpu.context().load_module(include_str!("kernel.ptx")) }?;
        Ok(Self { gpu: gpu.clone(), attend: module.function("attend")?, pages: Vec::new() })
    }

    /// Appends a page of a prompt, which has [`WORDS`] words.
    pub fn append(&mut self, page: &[u32]) -> Result<()> {
        assert_eq!(page.len(), WORDS);
        self.gpu.storage().insert(page).map(|page| self.pages.push(page))
    }

    /// Computes the next page from all earlier pages, stores it, and returns its words. At each
    /// `.await` the thread goes on with other conversations.
    pub async fn step(&mut self, token: u32) -> Result<Vec<u32>> {
        let (storage, stream) = (self.gpu.storage(), self.gpu.stream());
        let page = storage.zeros::<u32>(WORDS)?;
        let wanted = (Vec::from_iter(self.pages.iter().map(Stored::shared)), page.unique());
        let (past, mut next) = storage.acquire(wanted, &stream).await?;
        let arguments = (Table(&past), past.len(), token, &mut next, WORDS);
        // SAFETY: the kernel reads `WORDS` words of each page in the table, and writes the next.
        unsafe { stream.launch(&self.attend, WORDS, arguments) }?;
        let reply = stream.download_async(&next);
        // Other requests may evict these pages from now on. An eviction waits for the kernel.
        drop((past, next));
        self.pages.push(page);
        reply.await
    }
}
