//! Reads a crate's modules, and finds which module defines each name that another module uses.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Attribute, ImplItem, Item, UseTree};

/// The segments of a path. A module's path starts below the crate's root, which is empty.
pub type Segments = Vec<String>;

/// A use, in the module `from`, of something that the module `to` defines.
pub struct Import {
    pub from: Segments,
    pub to: Segments,
    /// The file, and the path as it is written there.
    pub evidence: String,
}

#[derive(Default)]
struct Module {
    file: PathBuf,
    /// The names of its items, other than modules.
    defined: BTreeSet<String>,
    /// The paths that its `use` items bind to each name.
    aliases: BTreeMap<String, Vec<Segments>>,
    globs: Vec<Segments>,
    /// Every path in its `use` items, code and macro calls.
    paths: BTreeSet<Segments>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Target {
    Module(Segments),
    ItemOf(Segments),
}

#[derive(Default)]
struct Crate(BTreeMap<Segments, Module>);

/// The imports within the crate whose `lib.rs` is in `source`, leaving out `#[cfg(test)]` code.
pub fn imports(source: &Path) -> Vec<Import> {
    let mut krate = Crate::default();
    let file = source.join("lib.rs");
    krate.read(&[], &file, source, &parse(&file));
    let mut imports = Vec::new();
    for (from, module) in &krate.0 {
        let file = module.file.strip_prefix(source).unwrap().display();
        for path in &module.paths {
            for target in krate.resolve(from, path, &mut Vec::new()) {
                let to = match target {
                    // A local variable can have the name of a module.
                    Target::Module(_) if path.len() == 1 => continue,
                    Target::Module(to) | Target::ItemOf(to) => to,
                };
                let evidence = format!("{file} uses `{}`", path.join("::"));
                imports.push(Import { from: from.clone(), to, evidence });
            }
        }
    }
    imports
}

fn parse(file: &Path) -> Vec<Item> {
    let text = fs::read_to_string(file).unwrap_or_else(|error| panic!("{file:?}: {error}"));
    syn::parse_file(&text).unwrap_or_else(|error| panic!("{file:?}: {error}")).items
}

fn joined(path: &[String], name: impl ToString) -> Segments {
    [path, &[name.to_string()]].concat()
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    let conditions = attributes.iter().filter(|attribute| attribute.path().is_ident("cfg"));
    conditions
        .map(|attribute| attribute.meta.require_list().unwrap().tokens.to_string().replace(' ', ""))
        .any(|condition| condition == "test" || condition.starts_with("all(test,"))
}

/// An item's attributes, and the name that it defines.
fn header(item: &Item) -> (&[Attribute], Option<&syn::Ident>) {
    match item {
        Item::Const(item) => (&item.attrs, Some(&item.ident)),
        Item::Enum(item) => (&item.attrs, Some(&item.ident)),
        Item::Fn(item) => (&item.attrs, Some(&item.sig.ident)),
        Item::Impl(item) => (&item.attrs, None),
        Item::Macro(item) => (&item.attrs, item.ident.as_ref()),
        Item::Mod(item) => (&item.attrs, None),
        Item::Static(item) => (&item.attrs, Some(&item.ident)),
        Item::Struct(item) => (&item.attrs, Some(&item.ident)),
        Item::Trait(item) => (&item.attrs, Some(&item.ident)),
        Item::Type(item) => (&item.attrs, Some(&item.ident)),
        Item::Union(item) => (&item.attrs, Some(&item.ident)),
        Item::Use(item) => (&item.attrs, None),
        _ => (&[], None),
    }
}

impl Crate {
    /// Adds the module at `path` and its descendants, whose files are in `folder`.
    fn read(&mut self, path: &[String], file: &Path, folder: &Path, items: &[Item]) {
        self.0.entry(path.to_vec()).or_default().file = file.into();
        for item in items.iter().filter(|item| !is_for_tests(header(item).0)) {
            let (attributes, name) = header(item);
            if let Item::Mod(child) = item {
                let (path, folder) =
                    (joined(path, &child.ident), folder.join(child.ident.to_string()));
                if let Some((_, items)) = &child.content {
                    self.read(&path, file, &folder, items);
                } else {
                    let flat = folder.with_extension("rs");
                    let file = if flat.exists() { flat } else { folder.join("mod.rs") };
                    self.read(&path, &file, &folder, &parse(&file));
                }
                continue;
            }
            let module = self.0.get_mut(path).unwrap();
            module.defined.extend(name.map(ToString::to_string));
            module.visit_item(item);
            if let Some(name) = name
                && attributes.iter().any(|attribute| attribute.path().is_ident("macro_export"))
            {
                let definition = joined(&[&["crate".to_owned()], path].concat(), name);
                self.0.get_mut(&[][..]).unwrap().aliases.insert(name.to_string(), vec![definition]);
            }
        }
    }

    /// What `path` means in `module`: nothing if it is of another crate, and several things if it
    /// depends on `cfg` or on the namespace. `active` holds the look-ups in progress.
    fn resolve(
        &self,
        module: &[String],
        path: &[String],
        active: &mut Vec<Segments>,
    ) -> BTreeSet<Target> {
        let mut targets = BTreeSet::from([Target::Module(module.to_vec())]);
        for segment in path {
            let step = |target| match (target, segment.as_str()) {
                (Target::Module(_), "crate") => [Target::Module(Vec::new())].into(),
                (Target::Module(module), "super") => {
                    [Target::Module(module[..module.len() - 1].to_vec())].into()
                }
                (Target::Module(module), name) if name != "self" => {
                    self.look_up(&module, name, active)
                }
                (target, _) => [target].into(),
            };
            targets = targets.into_iter().flat_map::<BTreeSet<_>, _>(step).collect();
        }
        targets
    }

    fn look_up(&self, path: &[String], name: &str, active: &mut Vec<Segments>) -> BTreeSet<Target> {
        let (module, full_name) = (&self.0[path], joined(path, name));
        if self.0.contains_key(&full_name) {
            return [Target::Module(full_name)].into();
        }
        if module.defined.contains(name) {
            return [Target::ItemOf(path.to_vec())].into();
        }
        if active.contains(&full_name) {
            return BTreeSet::new();
        }
        active.push(full_name);
        let candidates = module
            .aliases
            .get(name)
            .cloned()
            .unwrap_or_else(|| module.globs.iter().map(|glob| joined(glob, name)).collect());
        let found = candidates.iter().flat_map(|it| self.resolve(path, it, active)).collect();
        active.pop();
        found
    }
}

impl Module {
    fn add_use(&mut self, prefix: &[String], tree: &UseTree) {
        let (original, alias) = match tree {
            UseTree::Path(path) => return self.add_use(&joined(prefix, &path.ident), &path.tree),
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.add_use(prefix, tree));
            }
            UseTree::Glob(_) => {
                self.paths.insert(prefix.to_vec());
                return self.globs.push(prefix.to_vec());
            }
            UseTree::Name(name) => (&name.ident, None),
            UseTree::Rename(rename) => (&rename.ident, Some(rename.rename.to_string())),
        };
        let path = if original == "self" { prefix.to_vec() } else { joined(prefix, original) };
        let alias = alias.unwrap_or_else(|| path.last().unwrap().clone());
        self.aliases.entry(alias).or_default().push(path.clone());
        self.paths.insert(path);
    }

    /// Takes paths from a macro's tokens, which `syn` does not parse.
    fn scan(&mut self, tokens: TokenStream, may_define: bool) {
        let (mut path, mut colons) = (Segments::new(), 0);
        for token in tokens {
            match token {
                TokenTree::Punct(punct) if punct.as_char() == ':' => colons += 1,
                TokenTree::Ident(name) => {
                    let keywords = ["struct", "enum", "static"];
                    if may_define
                        && path.last().is_some_and(|last| keywords.contains(&last.as_str()))
                    {
                        self.defined.insert(name.to_string());
                    }
                    if std::mem::take(&mut colons) != 2 {
                        self.add_macro_path(&mut path);
                    }
                    path.push(name.to_string());
                }
                other => {
                    self.add_macro_path(&mut path);
                    colons = 0;
                    if let TokenTree::Group(group) = other {
                        self.scan(group.stream(), false);
                    }
                }
            }
        }
        self.add_macro_path(&mut path);
    }

    /// Takes the path. A lone word is left out, as it may be a field or the macro's own syntax.
    fn add_macro_path(&mut self, path: &mut Segments) {
        self.paths.extend(Some(std::mem::take(path)).filter(|path| path.len() > 1));
    }
}

impl Visit<'_> for Module {
    fn visit_item(&mut self, item: &Item) {
        match item {
            _ if is_for_tests(header(item).0) => {}
            Item::Use(import) => self.add_use(&[], &import.tree),
            // Such as `bitflags!` and `thread_local!`.
            Item::Macro(call) => {
                self.visit_path(&call.mac.path);
                self.scan(call.mac.tokens.clone(), call.ident.is_none());
            }
            _ => visit::visit_item(self, item),
        }
    }

    fn visit_impl_item(&mut self, item: &ImplItem) {
        if !matches!(item, ImplItem::Fn(function) if is_for_tests(&function.attrs)) {
            visit::visit_impl_item(self, item);
        }
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.visit_path(&call.path);
        self.scan(call.tokens.clone(), false);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.leading_colon.is_none() {
            self.paths.insert(path.segments.iter().map(|it| it.ident.to_string()).collect());
        }
        visit::visit_path(self, path);
    }

    /// The path in `pub(in path)` is no import.
    fn visit_visibility(&mut self, _: &syn::Visibility) {}
}
