// Ties components to things that change by themselves: a controller, a promise, an element's size, the clock.

import type { RefObject } from "preact";
import { useEffect, useLayoutEffect, useState } from "preact/hooks";
import { messageOf } from "./format";
import type { Observable } from "./observable";

export function useChanges(subject: Observable | null): void {
  const [, setCount] = useState(0);
  useLayoutEffect(() => subject?.subscribe(() => setCount((count) => count + 1)), [subject]);
}

export interface AsyncResult<T> {
  /** The latest value. While `waiting`, it answers an earlier question. */
  readonly value?: T;
  readonly error?: string;
  readonly waiting: boolean;
}

/** Asks again whenever `inputs` change, and ignores answers that come too late. */
export function useAnswer<T>(ask: () => Promise<T> | null, inputs: readonly unknown[]): AsyncResult<T> {
  const [answer, setAnswer] = useState<AsyncResult<T>>({ waiting: false });
  useLayoutEffect(() => {
    let current = true;
    const asked = ask();
    setAnswer((last) => (asked ? { value: last.value, waiting: true } : { waiting: false }));
    asked?.then(
      (value) => current && setAnswer({ value, waiting: false }),
      (error) => current && setAnswer({ error: messageOf(error), waiting: false }),
    );
    return () => {
      current = false;
    };
  }, inputs);
  return answer;
}

/** An element's size, or the last one that it had before it was hidden. */
export function useSize(ref: RefObject<Element>): { width: number; height: number } {
  const [size, setSize] = useState({ width: 0, height: 0 });
  useLayoutEffect(() => {
    const element = ref.current as Element;
    const read = () => {
      const { clientWidth: width, clientHeight: height } = element;
      if (width > 0) setSize((last) => (last.width === width && last.height === height ? last : { width, height }));
    };
    const observer = new ResizeObserver(read);
    observer.observe(element);
    read();
    return () => observer.disconnect();
  }, [ref]);
  return size;
}

/** Counts the periods for which `active` has been true, so that quick work shows no flicker of progress. */
export function useTicks(active: boolean, period = 300): number {
  const [ticks, setTicks] = useState(0);
  useEffect(() => {
    setTicks(0);
    const timer = active ? setInterval(() => setTicks((count) => count + 1), period) : undefined;
    return () => clearInterval(timer);
  }, [active, period]);
  return active ? ticks : 0;
}
