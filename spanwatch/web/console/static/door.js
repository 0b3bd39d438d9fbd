// On the sign-in page, where signing out leads too. The next person may be another one.

delete localStorage.author;
new BroadcastChannel("spanwatch-sign-in").postMessage("look again");
