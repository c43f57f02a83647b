//! Reads types and their doc comments from the source, by the names that serde gives them.

use std::fs;

use heck::{ToKebabCase, ToLowerCamelCase, ToShoutySnakeCase};
use syn::{
    Attribute, Expr, ExprLit, Fields, GenericArgument, ImplItem, Item, Lit, Meta, PathArguments,
    Token, punctuated::Punctuated,
};

use crate::project;

/// A struct or an enum.
pub struct Type {
    pub name: String,
    pub doc: String,
    pub is_enum: bool,
    /// The field that has an enum's value, if that is an object.
    pub tag: Option<String>,
    pub members: Vec<Member>,
}

pub struct Member {
    pub name: String,
    pub doc: String,
    /// The names in its type, from the outside in, such as `Vec` and `Doubt`.
    pub kind: Vec<String>,
    pub is_flattened: bool,
}

fn items(file: &str) -> Vec<Item> {
    syn::parse_file(&fs::read_to_string(project(file)).unwrap()).unwrap().items
}

pub fn types(file: &str) -> Vec<Type> {
    let read = |item| match item {
        Item::Struct(it) if matches!(it.fields, Fields::Named(_)) => Some(Type::new(
            &it.ident,
            &it.attrs,
            false,
            fields(&it.fields, serde(&it.attrs, "rename_all")),
        )),
        Item::Enum(it) => {
            let variants = it.variants.iter().map(|variant| {
                let mut member =
                    Member::new(&variant.ident, &variant.attrs, serde(&it.attrs, "rename_all"));
                for field in fields(&variant.fields, serde(&it.attrs, "rename_all_fields")) {
                    member.doc += &format!(" It also has `{}`.", field.name);
                }
                member
            });
            Some(Type::new(&it.ident, &it.attrs, true, variants.collect()))
        }
        _ => None,
    };
    items(file).into_iter().filter_map(read).collect()
}

/// The value and the doc comment of each constant that is a text.
pub fn constants(file: &str) -> Vec<(String, String)> {
    let of_item = |item| match item {
        Item::Const(it) => vec![(*it.expr, it.attrs)],
        Item::Impl(it) => (it.items.into_iter())
            .filter_map(|item| {
                if let ImplItem::Const(it) = item { Some((it.expr, it.attrs)) } else { None }
            })
            .collect(),
        _ => Vec::new(),
    };
    let all = items(file).into_iter().flat_map(of_item);
    all.filter_map(|(value, attributes)| Some((text(&value)?, doc(&attributes)))).collect()
}

impl Type {
    fn new(
        name: &syn::Ident,
        attributes: &[Attribute],
        is_enum: bool,
        members: Vec<Member>,
    ) -> Self {
        Self {
            name: name.to_string(),
            doc: doc(attributes),
            is_enum,
            tag: serde(attributes, "tag"),
            members,
        }
    }
}

impl Member {
    fn new(name: &syn::Ident, attributes: &[Attribute], case: Option<String>) -> Self {
        let name = name.to_string();
        let name = serde(attributes, "rename").unwrap_or_else(|| match case.as_deref() {
            Some("camelCase") => name.to_lower_camel_case(),
            Some("kebab-case") => name.to_kebab_case(),
            Some("SCREAMING_SNAKE_CASE") => name.to_shouty_snake_case(),
            Some(other) => panic!("{other} is not known"),
            None => name,
        });
        let is_flattened = serde(attributes, "flatten").is_some();
        Self { name, doc: doc(attributes), kind: Vec::new(), is_flattened }
    }
}

fn fields(fields: &Fields, case: Option<String>) -> Vec<Member> {
    let written = fields.iter().filter(|field| serde(&field.attrs, "skip").is_none());
    let member = |field: &syn::Field| {
        let member = Member::new(field.ident.as_ref()?, &field.attrs, case.clone());
        Some(Member { kind: names_in(&field.ty), ..member })
    };
    written.filter_map(member).collect()
}

fn names_in(kind: &syn::Type) -> Vec<String> {
    let syn::Type::Path(path) = kind else { return Vec::new() };
    let last = path.path.segments.last().unwrap();
    let mut names = vec![last.ident.to_string()];
    if let PathArguments::AngleBracketed(arguments) = &last.arguments
        && let Some(GenericArgument::Type(inner)) = arguments.args.first()
    {
        names.extend(names_in(inner));
    }
    names
}

/// The value of one of serde's options, which is empty if it takes none.
fn serde(attributes: &[Attribute], key: &str) -> Option<String> {
    let own = attributes.iter().filter(|attribute| attribute.path().is_ident("serde"));
    let mut options = own.flat_map(|it| {
        it.parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated).unwrap()
    });
    let option = options.find(|option| option.path().is_ident(key))?;
    Some(option.require_name_value().ok().and_then(|it| text(&it.value)).unwrap_or_default())
}

/// For a cell of a table.
fn doc(attributes: &[Attribute]) -> String {
    let own = attributes.iter().filter(|attribute| attribute.path().is_ident("doc"));
    let lines =
        String::from_iter(own.filter_map(|it| text(&it.meta.require_name_value().ok()?.value)));
    lines.trim().replace("`None`", "`null`").replace('|', "\\|")
}

fn text(value: &Expr) -> Option<String> {
    if let Expr::Lit(ExprLit { lit: Lit::Str(text), .. }) = value {
        Some(text.value())
    } else {
        None
    }
}
