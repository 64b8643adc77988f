// Keeps an element of ours on the page while Streamlit's elements for it come and go.

/**
 * When something above a component comes or goes, Streamlit has two elements for it for a while, and calls both in any
 * order. The one that stays is not called again when the other is removed.
 */
class Mount {
  /** The last call from each of Streamlit's elements, the newest last. */
  calls = [];

  /** `root` is our element. `receive` is given a call whenever `root` has to show its data. */
  constructor(root, receive) {
    Object.assign(this, { root, receive });
  }

  /** Takes a call from Streamlit, and returns what is to be done when its element is removed. */
  take(call) {
    this.calls = [...this.calls.filter((earlier) => earlier.parentElement !== call.parentElement), call];
    this.follow();
    return () => this.follow();
  }

  /** Follows the newest call whose element is still on the page. */
  follow() {
    this.calls = this.calls.filter((call) => call.parentElement.isConnected);
    const newest = this.calls.at(-1);
    if (!newest || newest === this.followed) return;
    this.followed = newest;
    if (this.root.parentNode !== newest.parentElement) newest.parentElement.append(this.root);
    this.receive(newest);
  }
}
