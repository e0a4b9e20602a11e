//! Defining a function by its formula.

/// Defines a function from its name, its `f32` settings if any, its class of types, and a formula
/// of one to three operands in which `T` is the element type.
///
/// Four clauses may follow, in this order. `kind` is what the passes know it as. `float32` names a
/// kernel that replaces the formula for that type. `monotone` says when the function is so.
/// `gradient` defines a second function with the same settings, whose operands are the result's
/// gradient, the operand and the result.
macro_rules! formula {
    (@class floats) => { $crate::ops::elementwise::Class::Floats };
    (@class integers) => { $crate::ops::elementwise::Class::Integers };
    (@class numbers) => { $crate::ops::elementwise::Class::Numbers };

    (@struct $(#[$doc:meta])* $name:ident {}) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub(crate) struct $name;
    };
    (@struct $(#[$doc:meta])* $name:ident { $($setting:ident),+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub(crate) struct $name { $(pub $setting: f32),+ }
    };
    (@settings $this:ident { $($setting:ident),* }) => {
        $(#[allow(unused_variables, reason = "a gradient may not need every setting")]
        let $setting = T::from($this.$setting);)*
    };
    (@kernel $kernel:path, $this:ident { $($setting:ident),* }, $($argument:expr),+) => {
        $kernel($($argument),+ $(, $this.$setting)*)
    };

    (@map $isa:ident, $tiles:ident, $out:ident, [$a:pat_param], $formula:expr) => {
        demitasse_kernels::map1($isa, $tiles[0].values(), $out.values(), move |$a: T| -> T { $formula })
    };
    (@map $isa:ident, $tiles:ident, $out:ident, [$a:pat_param, $b:pat_param], $formula:expr) => {
        demitasse_kernels::map2(
            $isa, $tiles[0].values(), $tiles[1].values(), $out.values(),
            move |$a: T, $b: T| -> T { $formula },
        )
    };
    (@map $isa:ident, $tiles:ident, $out:ident, [$a:pat_param, $b:pat_param, $c:pat_param], $formula:expr) => {
        demitasse_kernels::map3(
            $isa, $tiles[0].values(), $tiles[1].values(), $tiles[2].values(), $out.values(),
            move |$a: T, $b: T, $c: T| -> T { $formula },
        )
    };

    ($(#[$doc:meta])* $name:ident, $($rest:tt)+) => {
        formula!($(#[$doc])* $name {}, $($rest)+);
    };
    (
        $(#[$doc:meta])* $name:ident $settings:tt, $class:ident, |$($operand:pat_param),+| $formula:expr
        $(, kind: $kind:ident $(($field:ident))?)?
        $(, float32: $kernel:path)?
        $(, monotone: |$this:pat_param, $dtype:pat_param| $is_monotone:expr)?
        $(, gradient: $gradient:ident |$dy:pat_param, $x:pat_param, $y:pat_param| $dx:expr)?
    ) => {
        formula!(@struct $(#[$doc])* $name $settings);
        $(formula!($gradient $settings, $class, |$dy, $x, $y| $dx);)?

        impl $crate::ops::elementwise::Function for $name {
            fn result_type(&self, operands: &[$crate::tensor::DType]) -> $crate::error::Result<$crate::tensor::DType> {
                formula!(@class $class).common_type([$(stringify!($operand)),+].len(), operands)
            }

            #[allow(clippy::absurd_extreme_comparisons, reason = "only some of the types are unsigned")]
            fn apply(
                &self,
                isa: demitasse_kernels::Isa,
                tiles: &[$crate::ops::elementwise::Tile],
                out: $crate::ops::elementwise::TileMut,
            ) {
                $(if out.dtype == $crate::tensor::DType::F32 {
                    return formula!(@kernel $kernel, self $settings, isa, tiles[0].values(), out.values());
                })?
                $crate::tensor::match_dtype!(out.dtype, T in $class => {
                    formula!(@settings self $settings);
                    formula!(@map isa, tiles, out, [$($operand),+], $formula)
                });
            }

            $(fn kind(&self) -> $crate::ops::Kind<'_> {
                $crate::ops::Kind::$kind $((self.$field))?
            })?

            $(fn is_monotone_in(&self, _operand: usize, $dtype: $crate::tensor::DType) -> bool {
                let $this = self;
                $is_monotone
            })?
        }
    };
}

pub(super) use formula;
